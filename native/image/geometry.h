// Reduces a row's steps to as few passes over its pixels as give the same result: nearly always one.
// stoker/image/geometry.py makes the same choices from the same draws, and a test holds the two together.
#pragma once

#include "steps.h"

namespace stoker {

// How one axis of a pass's output comes from its input. The members apply in this order.
struct Axis {
  int start, length;  // the part of the input that is used,
  bool mirrored;      // perhaps backwards,
  int resized;        // is resampled to this length.
  int first, count;   // This part of it is kept,
  int offset, size;   // and this part of that is shown: what lies outside is padding.
  bool flipped;
};

// An operation on the pixels that a pass has made, with its parameters drawn.
struct Effect {
  Operation operation;
  const Step* step;
  Size size;  // of its result
  double amount = 0;
  std::array<double, 6> matrix{};  // of a warp: from a point of the result to a point of its input
  Rect patch{};                    // of an erasure,
  uint64_t key = 0;                // and what its noise is drawn from
};

struct Pass {
  Axis y, x;
  bool transposed = false;  // y runs along the stored rows, as in EXIF orientations 5 to 8
  bool resized = false, padded = false;
  Filter filter = Filter::bilinear;
  Border border = Border::constant;
  Fill fill{};
  std::vector<Effect> effects{};

  Size size() const { return {y.size, x.size}; }
  Size size_after_effects() const { return effects.empty() ? size() : effects.back().size; }
};

// False where the steps cannot be applied, or would make more than `max_pixels`.
bool plan(const std::vector<Step>& steps, Size stored, int orientation, uint64_t key, int64_t max_pixels,
          std::vector<Pass>& passes);

}  // namespace stoker
