#include "resample.h"

#include <algorithm>
#include <cstring>

namespace stoker {
namespace {

int row_bytes(const Pixels& in) { return int((in.size.width - 1) * in.pixel_step) + in.channels; }

// Calls `each(pixels, first channel)` for every set of channels that share their rows.
template <class Each>
void for_each_layer(const Pixels& in, Each each) {
  if (in.pixel_step > 1) return each(in, 0);
  for (int c = 0; c < in.channels; ++c)
    each(Pixels{in.data + c * in.channel_step, in.size, 1, in.row_step, 1, 1}, c);
}

}  // namespace

Rect Resampler::prepare(const Pass& pass, int shrink) {
  pass_ = pass;
  y_.build(pass.y, pass, shrink);
  x_.build(pass.x, pass, shrink);
  pitch_ = round_up(x_.count, kBlock);
  if (pass.transposed) return {x_.origin, y_.origin, x_.extent, y_.extent};
  return {y_.origin, x_.origin, y_.extent, x_.extent};
}

void Resampler::run(const Loops& loops, Pixels in, Target target) {
  loops_ = &loops;
  target_ = target;
  repeats_ = target.channels / in.channels;
  if (y_.count < pass_.y.size || x_.count < pass_.x.size) fill_border();
  if (!reads_pixels()) return;
  if (pass_.transposed) in = transposed(in);
  // Shrinking downwards first leaves less to turn. But the cubic overshoots and is clipped between the two
  // directions, so there only the order that Pillow 13 chooses gives its result.
  int fewer_rows = pass_.y.length - pass_.y.resized, fewer_columns = pass_.x.length - pass_.x.resized;
  bool down_first = y_.width == 1 ||
                    (fewer_rows > 0 && (pass_.filter == Filter::bilinear || fewer_rows > 2 * fewer_columns));
  for_each_layer(in, [&](const Pixels& layer, int channel) {
    down_first ? down_then_across(layer, channel) : across_then_down(layer, channel);
  });
}

void Resampler::trim() {
  for (Scratch* scratch : {&upright_, &strip_, &columns_, &blended_, &planes_}) scratch->trim();
}

// Only decoders' pixels come here, and those are interleaved. Turning their bytes makes planes of them.
Pixels Resampler::transposed(const Pixels& in) {
  int n = row_bytes(in);
  ptrdiff_t pitch = round_up(in.size.height, kStrip);
  uint8_t* out = upright_.reserve(size_t(n) * pitch);
  uint8_t* columns = columns_.reserve(size_t(n) * kStrip);
  for (int top = 0; top < in.size.height; top += kStrip) {
    const uint8_t* rows[kStrip];
    for (int i = 0; i < kStrip; ++i) rows[i] = in.data + std::min(top + i, in.size.height - 1) * in.row_step;
    loops_->to_columns(rows, n, columns);
    for (ptrdiff_t x = 0; x < n; ++x) std::memcpy(out + x * pitch + top, columns + x * kStrip, kStrip);
  }
  return {out, {in.size.width, in.size.height}, in.channels, pitch * in.pixel_step, 1, pitch};
}

void Resampler::down_then_across(const Pixels& in, int first_channel) {
  int n = row_bytes(in);
  size_t strip_pitch = round_up(n, kStrip), plane_size = pitch_ * kStrip;
  uint8_t* strip = strip_.reserve(strip_pitch * kStrip);
  uint8_t* planes = planes_.reserve(plane_size * in.channels);
  for (int top = 0; top < y_.count; top += kStrip) {
    int count = std::min(kStrip, y_.count - top);
    const uint8_t* rows[kStrip];
    for (int i = 0; i < count; ++i) {
      rows[i] = in.data + y_.starts[top + i] * in.row_step;
      if (y_.width == 1) continue;
      loops_->blend_rows(rows[i], in.row_step, y_.weights_of(top + i), y_.width, strip + i * strip_pitch, n);
      rows[i] = strip + i * strip_pitch;
    }
    across(in, rows, count, planes, plane_size);
    for (int c = 0; c < in.channels; ++c) deliver(first_channel + c, top, count, planes + c * plane_size);
  }
}

void Resampler::across_then_down(const Pixels& in, int first_channel) {
  size_t plane_size = pitch_ * round_up(in.size.height, kStrip);
  uint8_t* planes = planes_.reserve(plane_size * in.channels);
  for (int top = 0; top < in.size.height; top += kStrip) {
    int count = std::min(kStrip, in.size.height - top);
    const uint8_t* rows[kStrip];
    for (int i = 0; i < count; ++i) rows[i] = in.data + (top + i) * in.row_step;
    across(in, rows, count, planes + top * pitch_, plane_size);
  }
  uint8_t* strip = strip_.reserve(pitch_ * kStrip);
  for (int c = 0; c < in.channels; ++c) {
    for (int top = 0; top < y_.count; top += kStrip) {
      int count = std::min(kStrip, y_.count - top);
      for (int i = 0; i < count; ++i)
        loops_->blend_rows(planes + c * plane_size + y_.starts[top + i] * pitch_, pitch_,
                           y_.weights_of(top + i), y_.width, strip + i * pitch_, x_.count);
      deliver(first_channel + c, top, count, strip);
    }
  }
}

// Resamples a strip of `count` rows horizontally, into kStrip rows of each channel's plane.
void Resampler::across(const Pixels& in, const uint8_t** rows, int count, uint8_t* out, size_t plane_size) {
  std::fill(rows + count, rows + kStrip, rows[0]);
  uint8_t* columns = columns_.reserve(size_t(row_bytes(in)) * kStrip);
  uint8_t* blended = blended_.reserve(pitch_ * kStrip);
  loops_->to_columns(rows, row_bytes(in), columns);
  ptrdiff_t step = in.pixel_step * kStrip;
  picked_.resize(pitch_);
  std::fill(picked_.begin() + x_.count, picked_.end(), columns);
  const uint8_t** picked = picked_.data();
  if (x_.width > 1)
    for (ptrdiff_t i = 0; i < x_.count; ++i) picked[i] = blended + i * kStrip;
  for (int c = 0; c < in.channels; ++c, columns += kStrip) {
    if (x_.width > 1)
      loops_->blend_columns(columns, step, x_, blended);
    else
      for (int i = 0; i < x_.count; ++i) picked[i] = columns + x_.starts[i] * step;
    loops_->to_rows(picked, int(pitch_), out + c * plane_size, pitch_);
  }
}

void Resampler::deliver(int channel, int first_row, int rows, const uint8_t* in) {
  size_t width = pass_.x.size, at = (y_.before + first_row) * width + x_.before;
  for (int c = channel; c < channel + repeats_; ++c) {
    if (pitch_ == width && size_t(x_.count) == width)
      convert(c, at, in, rows * width);
    else
      for (int i = 0; i < rows; ++i) convert(c, at + i * width, in + i * pitch_, x_.count);
  }
}

void Resampler::fill_border() {
  size_t width = pass_.x.size, gap = width - x_.count, area = pass_.size().area();
  size_t first = y_.before * width + x_.before, end = first + (y_.count - 1) * width + x_.count;
  if (!y_.count || !x_.count) first = end = area;
  uint8_t* line = strip_.reserve(width);
  for (int c = 0; c < target_.channels; ++c) {
    std::memset(line, pass_.fill[c], width);
    for (size_t at = 0; at < first; at += width) convert(c, at, line, std::min(width, first - at));
    for (size_t at = first + x_.count; gap && at < end; at += width) convert(c, at, line, gap);
    for (size_t at = end; at < area; at += width) convert(c, at, line, std::min(width, area - at));
  }
}

void Resampler::convert(int channel, size_t at, const uint8_t* in, size_t n) {
  const Conversion& to = *target_.conversion;
  uint8_t* out = target_.data + (channel * pass_.size().area() + at) * to.item_size;
  to.apply(*loops_, channel, in, n, out);
}

void Conversion::apply(const Loops& loops, int channel, const uint8_t* in, size_t n, uint8_t* out) const {
  if (item_size == 1) {
    std::memcpy(out, in, n);
  } else if (item_size == 4) {
    loops.to_float(in, n, scale[channel], shift[channel], reinterpret_cast<float*>(out));
  } else {
    const uint16_t* entries = table.data() + 256 * channel;
    for (size_t i = 0; i < n; ++i) reinterpret_cast<uint16_t*>(out)[i] = entries[in[i]];
  }
}

}  // namespace stoker
