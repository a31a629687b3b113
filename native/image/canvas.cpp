#include "canvas.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace stoker {
namespace {

// Fills `weights` for blend_rows with a Gaussian of at most `size` taps, and returns its radius.
int gaussian(int size, double sigma, std::vector<int16_t>& weights) {
  constexpr int one = 1 << kWeightBits;
  auto height = [&](int at) { return std::exp(-0.5 * (at / sigma) * (at / sigma)); };
  // Beyond 3.5 sigma, all taps together are worth an eighth of a level.
  int radius = int(std::min<double>(size / 2, std::ceil(3.5 * sigma - 0.5)));
  double total = 1;
  for (int at = 1; at <= radius; ++at) total += 2 * height(at);
  weights.assign(2 * radius + 2, 0);
  // Rounding the running sum makes the weights add up to exactly one, however many there are.
  double sum = 0;
  int given = 0;
  for (int at = radius; at > 0; --at) {
    int due = int((sum += height(at)) / total * one + 0.5);
    weights[radius - at] = weights[radius + at] = int16_t(due - given);
    given = due;
  }
  weights[radius] = int16_t(one - 2 * given);
  return radius;
}

// Returns the weights of the four pixels around a point that lies a `fraction` of 2 to the 32 past the second.
std::array<int16_t, 4> weights_at(uint32_t fraction, Filter filter) {
  constexpr int one = 1 << kWeightBits;
  double t = fraction * 0x1p-32, both = filter == Filter::bicubic ? t * (1 - t) : 0;
  auto fixed = [](double weight) { return int16_t(std::lround(weight * one)); };
  int16_t first = fixed(-both * (1 - t)), third = fixed(t + both * t), fourth = fixed(-both * t);
  return {first, int16_t(one - first - third - fourth), third, fourth};
}

template <class Item>
void erase_as(const Effect& effect, uint8_t* planes, Size size, int channels) {
  const Palette& palette = effect.step->palette;
  Draws draws{effect.key, 0};
  uint64_t taken = 0, bits = 0;
  // Each draw gives four entries.
  auto next = [&] {
    bits = taken % 4 ? bits >> 16 : draws.bits(taken / 4);
    ++taken;
    return (bits & 0xFFFF) * palette.count >> 16;
  };
  auto [top, left, height, width] = effect.patch;
  for (int c = 0; c < channels; ++c) {
    const Item* entries = reinterpret_cast<const Item*>(palette.entries.data()) + c * palette.count;
    Item* row = reinterpret_cast<Item*>(planes) + c * size.area() + int64_t(top) * size.width + left;
    Item flat = effect.step->per_pixel ? 0 : entries[next()];
    for (int y = 0; y < height; ++y, row += size.width) {
      if (effect.step->per_pixel)
        for (int x = 0; x < width; ++x) row[x] = entries[next()];
      else
        std::fill_n(row, width, flat);
    }
  }
}

}  // namespace

bool erase(const Effect& effect, uint8_t* planes, Size size, int channels, int item_size) {
  const Palette& palette = effect.step->palette;
  if (!palette.count || palette.entries.size() != palette.count * channels * item_size) return false;
  auto as = item_size == 1 ? erase_as<uint8_t> : item_size == 2 ? erase_as<uint16_t> : erase_as<uint32_t>;
  as(effect, planes, size, channels);
  return true;
}

uint8_t* Canvas::start(const Loops& loops, Size size, int channels) {
  loops_ = &loops;
  channels_ = channels;
  pending_ = false;
  turn_page(size);
  return data_;
}

// Makes the other page the image, and returns the planes that were.
uint8_t* Canvas::turn_page(Size size) {
  uint8_t* before = data_;
  page_ ^= 1;
  data_ = pages_[page_].reserve(3 * size.area());
  size_ = size;
  return before;
}

bool Canvas::apply(const Effect& effect) {
  const EffectLoops& loops = *loops_->effects;
  double amount = effect.amount;
  float bias = effect.step->rounds ? 0.5f : 0.0f;
  auto rgb = [&] {
    flush();
    return Rgb{data_, size_t(size_.area())};
  };
  switch (effect.operation) {
    case Operation::brightness: blend_with(0, float(amount), bias); break;
    case Operation::contrast: blend_with(mean_grey(), float(amount), bias); break;
    case Operation::saturation:
      if (channels_ == 3) loops.saturate(rgb(), float(amount), bias);
      break;
    case Operation::hue:
      if (channels_ == 3) loops.turn_hue(rgb(), amount);
      break;
    case Operation::exact_hue:
      if (channels_ == 3) loops.turn_hue_exactly(rgb(), amount);
      break;
    case Operation::sharpness: sharpen(float(amount), bias); break;
    case Operation::posterize:
      then_all([mask = 0xFF00 >> int(std::clamp(amount, 0.0, 8.0))](int level) { return level & mask; });
      break;
    case Operation::solarize: then_all([&](int level) { return level < amount ? level : 255 - level; }); break;
    case Operation::solarize_add:
      then_all([&](int level) { return level < 128 ? int(std::clamp(level + amount, 0.0, 255.0)) : level; });
      break;
    case Operation::autocontrast:
      flush();
      for (int c = 0; c < channels_; ++c) autocontrast(c);
      break;
    case Operation::equalize:
      flush();
      for (int c = 0; c < channels_; ++c) equalize(c);
      break;
    case Operation::channels: set_channels(amount == 1 ? 1 : 3); break;
    case Operation::blur: blur(*effect.step, amount); break;
    case Operation::warp: warp(effect); break;
    case Operation::erase: flush(); return erase(effect, data_, size_, channels_, 1);
  }
  return true;
}

Pixels Canvas::pixels() {
  flush();
  return {data_, size_, channels_, size_.width, 1, ptrdiff_t(size_.area())};
}

bool Canvas::deliver(Target target) {
  if (target.channels != channels_) return false;
  flush();
  size_t area = size_.area();
  for (int c = 0; c < channels_; ++c)
    target.conversion->apply(*loops_, c, plane(c), area, target.data + c * area * target.conversion->item_size);
  return true;
}

void Canvas::trim() {
  for (Scratch* scratch : {&pages_[0], &pages_[1], &padded_, &line_}) scratch->trim();
}

// Appends a function of a level to a channel's table.
template <class Function>
void Canvas::then(int channel, Function function) {
  if (!pending_)
    for (Table& table : tables_) std::iota(table.begin(), table.end(), 0);
  pending_ = true;
  for (uint8_t& level : tables_[channel]) level = uint8_t(function(level));
}

template <class Function>
void Canvas::then_all(Function function) {
  for (int c = 0; c < channels_; ++c) then(c, function);
}

void Canvas::flush() {
  for (int c = 0; pending_ && c < channels_; ++c)
    loops_->effects->look_up(plane(c), size_.area(), tables_[c].data());
  pending_ = false;
}

void Canvas::blend_with(int base, float factor, float bias) {
  then_all([=](int level) { return std::clamp(int(float(base) + bias + factor * float(level - base)), 0, 255); });
}

int Canvas::mean_grey() {
  flush();
  uint64_t sum = loops_->effects->sum_of_grey(plane(0), plane(channels_ / 2), plane(channels_ - 1), size_.area());
  return int(double(sum) / double(size_.area()) + 0.5);
}

void Canvas::autocontrast(int channel) {
  uint8_t lowest, highest;
  loops_->effects->extremes(plane(channel), size_.area(), lowest, highest);
  if (highest <= lowest) return;
  double scale = 255.0 / (highest - lowest), offset = -lowest * scale;
  then(channel, [=](int level) { return std::clamp(int(level * scale + offset), 0, 255); });
}

void Canvas::equalize(int channel) {
  // Neighbouring pixels are often equal, and would wait for each other on a single counter.
  constexpr int kWays = 4;
  uint64_t counts[kWays][256] = {};
  const uint8_t* levels = plane(channel);
  size_t n = size_.area(), i = 0;
  for (; i + kWays <= n; i += kWays)
    for (int way = 0; way < kWays; ++way) ++counts[way][levels[i + way]];
  for (; i < n; ++i) ++counts[0][levels[i]];

  uint64_t below[256], below_highest = 0, sum = 0;
  for (int level = 0; level < 256; ++level) {
    below[level] = sum;
    for (auto& way : counts) sum += way[level];
    if (sum > below[level]) below_highest = below[level];
  }
  if (uint64_t step = below_highest / 255)
    then(channel, [&](int level) { return std::min<uint64_t>((below[level] + step / 2) / step, 255); });
}

void Canvas::set_channels(int channels) {
  flush();
  if (channels < channels_) loops_->effects->saturate({data_, size_t(size_.area())}, 0, 0);
  for (int c = channels_; c < channels; ++c) std::memcpy(plane(c), plane(0), size_.area());
  channels_ = channels;
}

void Canvas::sharpen(float factor, float bias) {
  auto [height, width] = size_;
  if (height < 3 || width < 3) return;
  flush();
  const uint8_t* in = turn_page(size_);
  size_t area = size_.area(), edge = width + 1;
  for (int c = 0; c < channels_; ++c, in += area) {
    // The plane is taken as one long row, and then its outermost pixels, which stay as they were, are put back.
    uint8_t* out = plane(c);
    loops_->effects->sharpen(in + edge, width, area - 2 * edge, factor, bias, out + edge);
    std::memcpy(out, in, edge);
    std::memcpy(out + area - edge, in + area - edge, edge);
    for (size_t at = 2 * size_t(width); at < area - edge; at += width) std::memcpy(out + at - 1, in + at - 1, 2);
  }
}

void Canvas::blur(const Step& step, double sigma) {
  int radius_x = gaussian(step.size.width, sigma, weights_x_);
  int radius_y = gaussian(step.size.height, sigma, weights_y_);
  if (!radius_x && !radius_y) return;
  flush();
  auto [height, width] = size_;
  size_t pitch = size_t(width) + 2 * radius_x;
  uint8_t* padded = padded_.reserve(size_t(height + 2 * radius_y) * width);
  uint8_t* lines = line_.reserve(pitch * height);
  for (int c = 0; c < channels_; ++c) {
    for (int y = 0; y < height; ++y) std::memcpy(lines + y * pitch + radius_x, plane(c) + size_t(y) * width, width);
    for (int i = 0; i < radius_x; ++i) {
      for (int x : {-1 - i, width + i}) {
        int from = position_inside(x, width, step.border);
        for (int y = 0; y < height; ++y) lines[y * pitch + radius_x + x] = plane(c)[size_t(y) * width + from];
      }
    }
    auto padded_row = [&](int y) { return padded + size_t(radius_y + y) * width; };
    for (int y = 0; y < height; ++y)
      loops_->blend_rows(lines + y * pitch, 1, weights_x_.data(), 2 * radius_x + 1, padded_row(y), width);
    for (int i = 0; i < radius_y; ++i)
      for (int y : {-1 - i, height + i})
        std::memcpy(padded_row(y), padded_row(position_inside(y, height, step.border)), width);
    for (int y = 0; y < height; ++y)
      loops_->blend_rows(padded_row(y - radius_y), width, weights_y_.data(), 2 * radius_y + 1,
                         plane(c) + size_t(y) * width, width);
  }
}

void Canvas::pack_words(const Fill& fill, uint32_t* words) {
  auto [height, width] = size_;
  size_t pitch = width + 2 * kMargin;
  uint32_t* row = std::fill_n(words, kFillRows * pitch, uint32_t(fill[0] | fill[1] << 8 | fill[2] << 16));
  for (int y = -kMargin; y < height + kMargin; ++y, row += pitch) {
    size_t at = size_t(std::clamp(y, 0, height - 1)) * width;
    loops_->effects->to_words(plane(0) + at, plane(channels_ / 2) + at, plane(channels_ - 1) + at, width,
                              row + kMargin);
    std::fill_n(row, kMargin, row[kMargin]);
    std::fill_n(row + kMargin + width, kMargin, row[kMargin + width - 1]);
  }
}

// A warp that moves each row as a whole, either along itself or up and down. It needs no pixel's own taps.
void Canvas::slide(WarpRow row, int64_t drift, Filter filter, const Fill& fill) {
  constexpr int64_t half = int64_t(1) << 31;
  auto [height, width] = size_;
  const uint8_t* in = turn_page(size_);
  uint8_t* padded = line_.reserve(size_t(width) + 2 * kMargin) + kMargin;
  for (int y = 0; y < height; ++y, row.x += drift, row.y += 2 * half) {
    int64_t shift = row.x >> 32, from = row.y >> 32;
    int64_t first = std::clamp<int64_t>(-shift, 0, width), end = std::clamp<int64_t>(width - shift, first, width);
    if (from < 0 || from >= height) end = first;
    bool across = uint32_t(row.x) != half;
    int64_t point = (across ? row.x : row.y) - half, second = point >> 32;
    std::array<int16_t, 4> weights = weights_at(uint32_t(point), filter);
    for (int c = 0; c < channels_; ++c) {
      uint8_t* out = plane(c) + size_t(y) * width;
      std::memset(out, fill[c], first);
      std::memset(out + end, fill[c], width - end);
      if (first == end) continue;
      auto line = [&](int64_t at) { return in + c * size_.area() + std::clamp<int64_t>(at, 0, height - 1) * width; };
      if (filter == Filter::nearest) {
        std::memcpy(out + first, line(from) + (first + shift), end - first);
        continue;
      }
      if (across) {
        std::memcpy(padded, line(from), width);
        std::fill_n(padded - kMargin, kMargin, padded[0]);
        std::fill_n(padded + width, kMargin, padded[width - 1]);
      }
      const uint8_t* taps[4];
      for (int k = 0; k < 4; ++k)
        taps[k] = across ? padded + (first + second - 1 + k) : line(second - 1 + k) + (first + shift);
      loops_->effects->interpolate(taps, weights.data(), end - first, out + first);
    }
  }
}

void Canvas::warp(const Effect& effect) {
  auto [a, b, c, d, e, f] = effect.matrix;
  Filter filter = effect.step->filter;
  if (a == 1 && b == 0 && d == 0 && e == 1 && c == std::floor(c) && f == std::floor(f)) filter = Filter::nearest;
  // Pillow finds the nearest pixel in 16.16 fixed point, and a mask must get the same pixels either way.
  auto fixed = [&](double value) {
    return filter == Filter::nearest ? int64_t(std::floor(value * 0x1p16 + 0.5)) * (1 << 16)
                                     : int64_t(std::floor(value * 0x1p32 + 0.5));
  };
  flush();
  WarpRow row{nullptr, size_, fixed(c + a * 0.5 + b * 0.5), fixed(f + d * 0.5 + e * 0.5), fixed(a), fixed(d)};
  bool keeps_size = effect.size.height == size_.height && effect.size.width == size_.width;
  if (keeps_size && a == 1 && d == 0 && e == 1 && (f == std::floor(f) || (b == 0 && c == std::floor(c))))
    return slide(row, fixed(b), filter, effect.step->fill);

  size_t count = size_t(size_.width + 2 * kMargin) * (size_.height + 2 * kMargin + kFillRows);
  auto* words = reinterpret_cast<uint32_t*>(padded_.reserve(count * sizeof(uint32_t)));
  pack_words(effect.step->fill, words);
  row.words = words;
  turn_page(effect.size);
  auto* line = reinterpret_cast<uint32_t*>(line_.reserve(round_up(size_.width, kRun) * sizeof(uint32_t)));
  for (int y = 0; y < size_.height; ++y, row.x += fixed(b), row.y += fixed(e)) {
    loops_->effects->warp_row(row, filter, size_.width, line);
    loops_->effects->from_words(line, size_.width, data_ + size_t(y) * size_.width, size_.area(), channels_);
  }
}

}  // namespace stoker
