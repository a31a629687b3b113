// Applies effects to the 8-bit planes that a pass has made, while they are still in the processor's cache.
#pragma once

#include "resample.h"

namespace stoker {

class Canvas {
 public:
  // Returns memory for the planes of a new image. The previous image stays readable until the first effect.
  uint8_t* start(const Loops& loops, Size size, int channels);
  bool apply(const Effect& effect);
  Pixels pixels();
  bool deliver(Target target);
  void trim();

 private:
  using Table = std::array<uint8_t, 256>;

  uint8_t* plane(int channel) { return data_ + channel * size_.area(); }
  template <class Function>
  void then(int channel, Function function);
  template <class Function>
  void then_all(Function function);
  void flush();
  void blend_with(int base, float factor, float bias);
  int mean_grey();
  void autocontrast(int channel);
  void equalize(int channel);
  void set_channels(int channels);
  void sharpen(float factor, float bias);
  void blur(const Step& step, double sigma);
  void warp(const Effect& effect);
  void slide(WarpRow row, int64_t drift, Filter filter, const Fill& fill);
  void pack_words(const Fill& fill, uint32_t* words);
  uint8_t* turn_page(Size size);

  const Loops* loops_ = nullptr;
  uint8_t* data_ = nullptr;
  Size size_;
  int channels_ = 0, page_ = 0;
  // Operations that map each level to another are put off, so that neighbours among them take one pass.
  std::array<Table, 3> tables_;
  bool pending_ = false;
  std::vector<int16_t> weights_x_, weights_y_;
  Scratch pages_[2], padded_, line_;
};

// Overwrites an effect's patch in contiguous planes whose entries have `item_size` bytes.
bool erase(const Effect& effect, uint8_t* planes, Size size, int channels, int item_size);

}  // namespace stoker
