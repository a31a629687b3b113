#include "loops.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include <algorithm>

namespace stoker {
namespace {

inline uint8x16_t blend(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps) {
  int32x4_t a = vdupq_n_s32(0), b = a, c = a, d = a;
  for (int k = 0; k < taps; ++k) {
    uint8x16_t bytes = vld1q_u8(in + k * step);
    int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
    int16x8_t high = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
    a = vmlal_n_s16(a, vget_low_s16(low), weights[k]);
    b = vmlal_high_n_s16(b, low, weights[k]);
    c = vmlal_n_s16(c, vget_low_s16(high), weights[k]);
    d = vmlal_high_n_s16(d, high, weights[k]);
  }
  uint16x8_t low = vcombine_u16(vqrshrun_n_s32(a, kWeightBits), vqrshrun_n_s32(b, kWeightBits));
  uint16x8_t high = vcombine_u16(vqrshrun_n_s32(c, kWeightBits), vqrshrun_n_s32(d, kWeightBits));
  return vcombine_u8(vqmovn_u16(low), vqmovn_u16(high));
}

void blend_rows(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps, uint8_t* out, int n) {
  if (n < kBlock) return plain_loops.blend_rows(in, step, weights, taps, out, n);
  for (int next = 0; next < n; next += kBlock) {
    int at = std::min(next, n - kBlock);
    vst1q_u8(out + at, blend(in + at, step, weights, taps));
  }
}

void blend_columns(const uint8_t* in, ptrdiff_t step, const Taps& taps, uint8_t* out) {
  for (int i = 0; i < taps.count; ++i)
    for (int at = 0; at < kStrip; at += kBlock, out += kBlock)
      vst1q_u8(out, blend(in + taps.starts[i] * step + at, step, taps.weights_of(i), taps.width));
}

// Transposes the 16 by 16 bytes that start `at` bytes into each of `lines`.
inline void transpose(const uint8_t* const* lines, int at, uint8_t* out, ptrdiff_t step) {
  uint8x16_t v[kBlock], mixed[kBlock];
  for (int i = 0; i < kBlock; ++i) v[i] = vld1q_u8(lines[i] + at);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = vzip1q_u8(v[i], v[i + 8]);
      mixed[2 * i + 1] = vzip2q_u8(v[i], v[i + 8]);
    }
    for (int i = 0; i < kBlock; ++i) v[i] = mixed[i];
  }
  for (int i = 0; i < kBlock; ++i) vst1q_u8(out + i * step, v[i]);
}

void to_columns(const uint8_t* const* rows, int n, uint8_t* out) {
  if (n < kBlock) return plain_loops.to_columns(rows, n, out);
  for (int next = 0; next < n; next += kBlock) {
    int x = std::min(next, n - kBlock);
    for (int y = 0; y < kStrip; y += kBlock) transpose(rows + y, x, out + ptrdiff_t(x) * kStrip + y, kStrip);
  }
}

void to_rows(const uint8_t* const* columns, int n, uint8_t* out, ptrdiff_t step) {
  for (int x = 0; x < n; x += kBlock)
    for (int y = 0; y < kStrip; y += kBlock) transpose(columns + x, y, out + y * step + x, step);
}

// NEON is part of the base instruction set, so the compiler vectorises the plain conversion by itself.
void to_float(const uint8_t* in, size_t n, float scale, float shift, float* out) {
  plain_loops.to_float(in, n, scale, shift, out);
}

const Loops loops{"NEON", blend_rows, blend_columns, to_columns, to_rows, to_float, &baseline::effect_loops};

}  // namespace

const Loops* neon_loops() { return &loops; }

}  // namespace stoker
#else
const stoker::Loops* stoker::neon_loops() { return nullptr; }
#endif
