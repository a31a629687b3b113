// Blending with AVX-512. Turning strips and converting to floats wait for memory, so they stay with AVX2.
#include "loops.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#include <algorithm>
#include <cstring>

#define WIDE __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni")))

namespace stoker {
namespace wide {

// Blends 64 bytes. `row(k)` loads the input of a tap, and `pair(k)` its weight and the next one's.
template <class Row, class Pair>
WIDE inline __m512i blend(int taps, Row row, Pair pair) {
  __m512i half = _mm512_set1_epi32(1 << (kWeightBits - 1)), even = _mm512_set1_epi16(255);
  __m512i sums[4] = {half, half, half, half};
  for (int k = 0; k < taps; k += 2) {
    // An odd number of taps is padded with a weight of zero.
    __m512i a = row(k), b = row(std::min(k + 1, taps - 1)), w = pair(k);
    __m512i low = _mm512_unpacklo_epi16(a, b), high = _mm512_unpackhi_epi16(a, b);
    sums[0] = _mm512_dpwssd_epi32(sums[0], _mm512_and_si512(low, even), w);
    sums[1] = _mm512_dpwssd_epi32(sums[1], _mm512_and_si512(high, even), w);
    sums[2] = _mm512_dpwssd_epi32(sums[2], _mm512_srli_epi16(low, 8), w);
    sums[3] = _mm512_dpwssd_epi32(sums[3], _mm512_srli_epi16(high, 8), w);
  }
  for (__m512i& sum : sums) sum = _mm512_maskz_srai_epi32(0xFFFF, sum, kWeightBits);
  __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(sums[0], sums[1]), _mm512_packs_epi32(sums[2], sums[3]));
  return _mm512_shuffle_epi8(bytes, _mm512_set4_epi32(0x0F070E06, 0x0D050C04, 0x0B030A02, 0x09010800));
}

WIDE inline __m256i load(const uint8_t* at) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)); }

inline int32_t pair_at(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  return pair;
}

WIDE void blend_rows(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps, uint8_t* out, int n) {
  if (n < 64) return avx2_loops()->blend_rows(in, step, weights, taps, out, n);
  auto pair = [&](int k) WIDE { return _mm512_set1_epi32(pair_at(weights + k)); };
  for (int next = 0; next < n; next += 64) {
    int at = std::min(next, n - 64);
    auto row = [&](int k) WIDE { return _mm512_loadu_si512(in + at + k * step); };
    _mm512_storeu_si512(out + at, blend(taps, row, pair));
  }
}

// A vector holds two columns, each with weights of its own.
WIDE void blend_columns(const uint8_t* in, ptrdiff_t step, const Taps& taps, uint8_t* out) {
  const int16_t* weights = taps.weights.data();
  const int* starts = taps.starts.data();
  int width = taps.width, pitch = taps.pitch(), left = taps.count;
  for (; left >= 2; left -= 2, starts += 2, weights += 2 * pitch, out += 2 * kStrip) {
    const uint8_t *first = in + starts[0] * step, *second = in + starts[1] * step;
    auto row = [&](int k) WIDE {
      return _mm512_mask_broadcast_i64x4(_mm512_castsi256_si512(load(first + k * step)), 0xF0,
                                         load(second + k * step));
    };
    auto pair = [&](int k) WIDE {
      return _mm512_mask_set1_epi32(_mm512_set1_epi32(pair_at(weights + k)), 0xFF00, pair_at(weights + pitch + k));
    };
    _mm512_storeu_si512(out, blend(width, row, pair));
  }
  if (left) blend_rows(in + starts[0] * step, step, weights, width, out, kStrip);
}

}  // namespace wide

// VBMI looks a level up in a table in two instructions. The processors that lack it are also those that lower
// their clock for wide vectors.
const Loops* avx512_loops() {
  const Loops* narrow = avx2_loops();
  bool present = narrow && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                 __builtin_cpu_supports("avx512vnni");
  if (!present) return nullptr;
  static const Loops loops{"AVX-512",       wide::blend_rows, wide::blend_columns,  narrow->to_columns,
                           narrow->to_rows, narrow->to_float, &avx512::effect_loops};
  return &loops;
}

}  // namespace stoker
#else
const stoker::Loops* stoker::avx512_loops() { return nullptr; }
#endif
