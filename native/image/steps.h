// The steps as the kernel gets them, and the random numbers that they draw.
// stoker/image/primitives.py describes each kind, and stoker/image/kernel.py fills these in.
#pragma once

#include <array>
#include <vector>

#include "pixels.h"

namespace stoker {

enum class Filter { nearest, bilinear, bicubic };
enum class Border { constant, edge, reflect, symmetric };
enum class Rounding { none, nearest, toward_zero };
enum class Operation {
  // Those of an Adjust step.
  brightness,
  contrast,
  saturation,
  hue,
  exact_hue,
  sharpness,
  posterize,
  solarize,
  solarize_add,
  autocontrast,
  equalize,
  channels,
  // Those of other steps.
  blur,
  warp,
  erase,
};
using Fill = std::array<uint8_t, kMostChannels>;

// The stream of stoker.core.keys.uniform.
struct Draws {
  uint64_t key, first;

  uint64_t bits(uint64_t index) const {
    uint64_t x = key + (first + index + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
    return x ^ (x >> 31);
  }
  double operator[](uint64_t index) const { return double(bits(index) >> 11) * 0x1p-53; }
};

// A random number: one of `values`, or anything between the two of them.
struct Amount {
  std::vector<double> values{0};
  bool continuous = false;

  double at(double draw) const {
    return continuous ? values[0] + (values[1] - values[0]) * draw : values[size_t(draw * values.size())];
  }
};

// What an erased patch is filled from: `count` entries for each channel, in the type of the pixels.
struct Palette {
  std::vector<uint8_t> entries;
  size_t count = 0;
};

struct Step {
  enum class Kind {
    resize,
    center_crop,
    processor_crop,
    random_crop,
    random_resized_crop,
    horizontal_flip,
    vertical_flip,
    pad,
    scale_jitter,
    random_shortest_size,
    letterbox,
    aspect_buckets,
    affine,
    adjust,
    blur,
    erase,
    choice,
  };
  Kind kind;
  uint64_t first_draw = 0;

  Size size;
  int short_side = 0, max_size = 0;  // of a resize that keeps the aspect ratio; 0 where not given
  Filter filter = Filter::bilinear;
  std::array<int, 4> padding{};  // left, top, right, bottom
  bool pad_if_needed = false, pads_before = false;
  Border border = Border::constant;
  Fill fill{};
  std::array<double, 2> scale{}, ratio{};
  double probability = 0;
  std::vector<std::array<int, 2>> sizes;  // the height and width of each bucket
  bool centered = false;

  Amount amount;
  Operation operation{};
  bool rounds = false;

  Amount angle, zoom, shift_x, shift_y, shear_x, shear_y;
  bool relative = false, expand = false;
  Rounding rounding = Rounding::none;
  std::vector<double> center;  // empty for the middle of the image

  Palette palette;
  bool per_pixel = false;

  std::vector<std::vector<Step>> options;
  std::vector<double> weights;
  int count = 0;
  bool repeats = true;
};

}  // namespace stoker
