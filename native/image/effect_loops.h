// The inner loops of the colour operations and of warps. effect_loops.inc holds their one source, which is
// compiled once for each instruction set. All of them give the same bytes.
#pragma once

#include "steps.h"

namespace stoker {

// Three planes of `n` levels each, one after the other.
struct Rgb {
  uint8_t* red;
  size_t n;
};

// The input of a warp has the channels of a pixel in one word, and a margin that repeats its edge.
// Its first kFillRows rows hold the fill, which is what a point outside the image reads.
constexpr int kMargin = 2, kFillRows = 4;
constexpr int kRun = 32;  // pixels that are warped at a time

// One row of a warp's result. Coordinates are in 32.32 fixed point.
struct WarpRow {
  const uint32_t* words;
  Size size;  // of the input, without its margin
  int64_t x, y, step_x, step_y;
};

struct EffectLoops {
  void (*look_up)(uint8_t* levels, size_t n, const uint8_t* table);
  void (*extremes)(const uint8_t* levels, size_t n, uint8_t& lowest, uint8_t& highest);
  uint64_t (*sum_of_grey)(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t n);
  // `bias` is 0 to cut fractions off, as Pillow does, or 0.5 to round them.
  void (*saturate)(Rgb image, float factor, float bias);
  // Both turn the hue by a share of the circle. The first does so in whole 255ths of it, as Pillow.
  void (*turn_hue)(Rgb image, double share);
  void (*turn_hue_exactly)(Rgb image, double share);
  // Blends `n` levels with the smoothed image. They must have neighbours on all sides.
  void (*sharpen)(const uint8_t* in, ptrdiff_t step, size_t n, float factor, float bias, uint8_t* out);
  // Blends four runs of `n` levels by weights that add up to 2 to the kWeightBits, and cuts fractions off.
  void (*interpolate)(const uint8_t* const* taps, const int16_t* weights, size_t n, uint8_t* out);
  void (*to_words)(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t n, uint32_t* out);
  void (*from_words)(const uint32_t* in, size_t n, uint8_t* out, size_t plane_size, int channels);
  void (*warp_row)(WarpRow row, Filter filter, int n, uint32_t* out);
};

// With the instructions that every processor of the architecture has, which on ARM includes NEON.
namespace baseline {
extern const EffectLoops effect_loops;
}
namespace avx2 {
extern const EffectLoops effect_loops;
}
namespace avx512 {
extern const EffectLoops effect_loops;
}

}  // namespace stoker
