// The inner loops of resampling, once for each instruction set. All of them give the same bytes.
//
// Blending whole rows suits vector instructions and blending along a row does not. So for the horizontal
// part a strip of rows is turned into columns of kStrip bytes, which blend as rows do, and turned back.
#pragma once

#include <vector>

#include "effect_loops.h"
#include "taps.h"

namespace stoker {

constexpr int kStrip = 32;
constexpr int kBlock = 16;  // columns that are turned at a time

struct Loops {
  const char* name;
  // `out` becomes the weighted sum of `taps` runs of `n` bytes, `step` apart.
  void (*blend_rows)(const uint8_t* in, ptrdiff_t step, const int16_t* weights, int taps, uint8_t* out,
                     int n);
  // The same for every output of `taps`, on columns.
  void (*blend_columns)(const uint8_t* in, ptrdiff_t step, const Taps& taps, uint8_t* out);
  // Turns kStrip rows of `n` bytes into `n` consecutive columns.
  void (*to_columns)(const uint8_t* const* rows, int n, uint8_t* out);
  // Turns `n` columns, a multiple of kBlock, into kStrip rows that lie `step` apart.
  void (*to_rows)(const uint8_t* const* columns, int n, uint8_t* out, ptrdiff_t step);
  void (*to_float)(const uint8_t* in, size_t n, float scale, float shift, float* out);
  const EffectLoops* effects;
};

extern const Loops plain_loops;
// Null where the processor lacks them.
const Loops* avx512_loops();
const Loops* avx2_loops();
const Loops* neon_loops();

// Those that this processor can run, fastest first.
std::vector<const Loops*> available_loops();

}  // namespace stoker
