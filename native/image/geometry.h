// Reduces a row's steps to as few passes over its pixels as give the same result: nearly always one.
// stoker/image/geometry.py makes the same choices from the same draws, and a test holds the two together.
#pragma once

#include <array>
#include <vector>

#include "pixels.h"

namespace stoker {

enum class Filter { nearest, bilinear, bicubic };
enum class Border { constant, edge, reflect, symmetric };
using Fill = std::array<uint8_t, kMostChannels>;

struct Step {
  enum class Kind { resize, center_crop, random_crop, random_resized_crop, horizontal_flip, vertical_flip };
  Kind kind;
  int first_draw = 0;
  Size size;
  int short_side = 0, max_size = 0;  // of a resize that keeps the aspect ratio; 0 where not given
  Filter filter = Filter::bilinear;
  std::array<int, 4> padding{};  // left, top, right, bottom
  bool pad_if_needed = false;
  Border border = Border::constant;
  Fill fill{};
  std::array<double, 2> scale{}, ratio{};
  double probability = 0;
};

// How one axis of a pass's output comes from its input. The members apply in this order.
struct Axis {
  int start, length;  // the part of the input that is used,
  bool mirrored;      // perhaps backwards,
  int resized;        // is resampled to this length.
  int first, count;   // This part of it is kept,
  int offset, size;   // and this part of that is shown: what lies outside is padding.
  bool flipped;
};

struct Pass {
  Axis y, x;
  bool transposed = false;  // y runs along the stored rows, as in EXIF orientations 5 to 8
  bool resized = false, padded = false;
  Filter filter = Filter::bilinear;
  Border border = Border::constant;
  Fill fill{};

  Size size() const { return {y.size, x.size}; }
};

// False where the steps cannot be applied, or would make more than `max_pixels`.
bool plan(const std::vector<Step>& steps, Size stored, int orientation, uint64_t key, int64_t max_pixels,
          std::vector<Pass>& passes);

}  // namespace stoker
