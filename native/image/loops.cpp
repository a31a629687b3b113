#include "loops.h"

#include <algorithm>

namespace stoker {
namespace plain {

void blend_rows(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps, uint8_t* out, int n) {
  for (int at = 0; at < n; at += kStrip) {
    int run = std::min(kStrip, n - at);
    int32_t sums[kStrip];
    std::fill_n(sums, kStrip, 1 << (kWeightBits - 1));
    for (int k = 0; k < taps; ++k)
      for (int i = 0; i < run; ++i) sums[i] += weights[k] * in[k * step + at + i];
    for (int i = 0; i < run; ++i) out[at + i] = uint8_t(std::clamp(sums[i] >> kWeightBits, 0, 255));
  }
}

void blend_columns(const uint8_t* in, ptrdiff_t step, const Taps& taps, uint8_t* out) {
  for (int i = 0; i < taps.count; ++i, out += kStrip)
    blend_rows(in + taps.starts[i] * step, step, taps.weights_of(i), taps.width, out, kStrip);
}

void to_columns(const uint8_t* const* rows, int n, uint8_t* out) {
  for (int x = 0; x < n; ++x)
    for (int y = 0; y < kStrip; ++y) *out++ = rows[y][x];
}

void to_rows(const uint8_t* const* columns, int n, uint8_t* out, ptrdiff_t step) {
  for (int y = 0; y < kStrip; ++y)
    for (int x = 0; x < n; ++x) out[y * step + x] = columns[x][y];
}

void to_float(const uint8_t* in, size_t n, float scale, float shift, float* out) {
  for (size_t i = 0; i < n; ++i) out[i] = float(in[i]) * scale + shift;
}

}  // namespace plain

const Loops plain_loops{"plain",        plain::blend_rows, plain::blend_columns, plain::to_columns,
                        plain::to_rows, plain::to_float,   &baseline::effect_loops};

std::vector<const Loops*> available_loops() {
  std::vector<const Loops*> found;
  for (const Loops* loops : {avx512_loops(), avx2_loops(), neon_loops(), &plain_loops})
    if (loops) found.push_back(loops);
  return found;
}

}  // namespace stoker
