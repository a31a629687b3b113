// Carries out one pass: pixels in, converted CHW planes out.
#pragma once

#include "loops.h"

namespace stoker {

// What an 8-bit level becomes in the output.
struct Conversion {
  int item_size = 1;                                  // 1: itself
  std::array<float, kMostChannels> scale{}, shift{};  // 4: level * scale + shift
  std::vector<uint16_t> table;                        // 2: its entry, of 256 to a channel

  void apply(const Loops& loops, int channel, const uint8_t* in, size_t n, uint8_t* out) const;
};

// Contiguous CHW memory of a pass's size. Grey input is repeated in every channel.
struct Target {
  uint8_t* data;
  int channels;
  const Conversion* conversion;
};

class Resampler {
 public:
  // Returns the rectangle of the stored image, shrunk by `shrink`, that `run` needs.
  Rect prepare(const Pass& pass, int shrink);
  // False where the result is all padding.
  bool reads_pixels() const { return y_.count && x_.count; }
  void run(const Loops& loops, Pixels rectangle, Target target);
  void trim();

 private:
  Pixels transposed(const Pixels& in);
  void down_then_across(const Pixels& in, int first_channel);
  void across_then_down(const Pixels& in, int first_channel);
  void across(const Pixels& in, const uint8_t** rows, int count, uint8_t* out, size_t plane_size);
  void deliver(int channel, int first_row, int rows, const uint8_t* in);
  void fill_border();
  void convert(int channel, size_t at, const uint8_t* in, size_t n);

  Pass pass_;
  Taps y_, x_;
  const Loops* loops_ = nullptr;
  Target target_{};
  int repeats_ = 1;
  size_t pitch_ = 0;  // of rows that have their final width
  std::vector<const uint8_t*> picked_;
  Scratch upright_, strip_, columns_, blended_, planes_;
};

}  // namespace stoker
