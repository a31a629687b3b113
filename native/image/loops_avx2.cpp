#include "loops.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#include <algorithm>
#include <cstring>

// Marked one by one: a flag for the whole file would let AVX2 into inline functions that other files share.
#define AVX2 __attribute__((target("avx2")))
#define AVX2_INLINE __attribute__((target("avx2"), always_inline)) inline

namespace stoker {
namespace {

AVX2_INLINE __m256i load(const uint8_t* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}
AVX2_INLINE void store(uint8_t* at, __m256i v) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), v); }

AVX2_INLINE void add_pair(__m256i a, __m256i b, const int16_t* weights, __m256i* sums) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  // Even and odd bytes are widened by a mask and a shift, because fewer units can shuffle.
  __m256i w = _mm256_set1_epi32(pair), even = _mm256_set1_epi16(255);
  __m256i low = _mm256_unpacklo_epi16(a, b), high = _mm256_unpackhi_epi16(a, b);
  sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_and_si256(low, even), w));
  sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_and_si256(high, even), w));
  sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_srli_epi16(low, 8), w));
  sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_srli_epi16(high, 8), w));
}

AVX2_INLINE __m256i blend(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps) {
  __m256i half = _mm256_set1_epi32(1 << (kWeightBits - 1));
  __m256i sums[4] = {half, half, half, half};
  int k = 0;
  for (; k + 1 < taps; k += 2) add_pair(load(in + k * step), load(in + (k + 1) * step), weights + k, sums);
  if (k < taps) add_pair(load(in + k * step), _mm256_setzero_si256(), weights + k, sums);
  for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, kWeightBits);
  __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
  __m128i order = _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
  return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

AVX2 void blend_rows(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps, uint8_t* out,
                     int n) {
  if (n < kStrip) return plain_loops.blend_rows(in, step, weights, taps, out, n);
  for (int next = 0; next < n; next += kStrip) {
    int at = std::min(next, n - kStrip);  // the last vector overlaps, so that nothing is read past the row
    store(out + at, blend(in + at, step, weights, taps));
  }
}

AVX2 void blend_columns(const uint8_t* in, ptrdiff_t step, const Taps& taps, uint8_t* out) {
  const int16_t* weights = taps.weights.data();
  int width = taps.width, pitch = taps.pitch();
  for (int start : taps.starts) {
    store(out, blend(in + start * step, step, weights, width));
    weights += pitch;
    out += kStrip;
  }
}

// Transposes the 16 by 16 bytes in each half: four perfect shuffles swap the bits of row and column.
AVX2_INLINE void transpose(__m256i* v) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m256i mixed[kBlock];
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = _mm256_unpacklo_epi8(v[i], v[i + 8]);
      mixed[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[i + 8]);
    }
    for (int i = 0; i < kBlock; ++i) v[i] = mixed[i];
  }
}

AVX2 void to_columns(const uint8_t* const* rows, int n, uint8_t* out) {
  if (n < kBlock) return plain_loops.to_columns(rows, n, out);
  for (int next = 0; next < n; next += kBlock) {
    ptrdiff_t at = std::min(next, n - kBlock);
    __m256i v[kBlock];
    for (int i = 0; i < kBlock; ++i)
      v[i] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows[i + kBlock] + at),
                                 reinterpret_cast<const __m128i*>(rows[i] + at));
    transpose(v);
    for (int i = 0; i < kBlock; ++i) store(out + (at + i) * kStrip, v[i]);
  }
}

AVX2 void to_rows(const uint8_t* const* columns, int n, uint8_t* out, ptrdiff_t step) {
  for (int at = 0; at < n; at += kBlock) {
    __m256i v[kBlock];
    for (int i = 0; i < kBlock; ++i) v[i] = load(columns[at + i]);
    transpose(v);
    for (int i = 0; i < kBlock; ++i)
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(out + (i + kBlock) * step + at),
                           reinterpret_cast<__m128i*>(out + i * step + at), v[i]);
  }
}

AVX2_INLINE __m256 eight_floats(const uint8_t* in, float scale, float shift) {
  __m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(in)));
  return _mm256_add_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(wide), _mm256_set1_ps(scale)), _mm256_set1_ps(shift));
}

AVX2 void to_float(const uint8_t* in, size_t n, float scale, float shift, float* out) {
  if (n < 8) {
    for (size_t at = 0; at < n; ++at) out[at] = float(in[at]) * scale + shift;
    return;
  }
  size_t at = 0;
  if (n >= 2048) {
    // A batch of large images is not in the cache, and an ordinary store would first fetch what it
    // overwrites.
    _mm256_storeu_ps(out, eight_floats(in, scale, shift));
    for (at = -reinterpret_cast<uintptr_t>(out) % 32 / sizeof(float); at + 8 <= n; at += 8)
      _mm256_stream_ps(out + at, eight_floats(in + at, scale, shift));
    _mm_sfence();
  }
  for (; at + 8 <= n; at += 8) _mm256_storeu_ps(out + at, eight_floats(in + at, scale, shift));
  if (at < n) _mm256_storeu_ps(out + n - 8, eight_floats(in + n - 8, scale, shift));
}

const Loops loops{"AVX2", blend_rows, blend_columns, to_columns, to_rows, to_float, &avx2::effect_loops};

}  // namespace

const Loops* avx2_loops() { return __builtin_cpu_supports("avx2") ? &loops : nullptr; }

}  // namespace stoker
#else
const stoker::Loops* stoker::avx2_loops() { return nullptr; }
#endif
