#include "taps.h"

#include <algorithm>
#include <cmath>

namespace stoker {
namespace {

// The triangle, and Keys' cubic with a = -0.5, as in Pillow.
double weight(Filter filter, double distance) {
  double x = std::abs(distance);
  if (filter == Filter::bilinear) return std::max(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

}  // namespace

int position_inside(int at, int count, Border border) {
  if (at >= 0 && at < count) return at;
  if (border == Border::edge || count == 1) return std::clamp(at, 0, count - 1);
  int repeats_edge = border == Border::symmetric;
  int period = 2 * (count - 1 + repeats_edge);
  at = (at % period + period) % period;
  return at < count ? at : period - repeats_edge - at;
}

void Taps::build(const Axis& axis, const Pass& pass, int shrink) {
  before = after = 0;
  if (pass.border == Border::constant) {
    before = std::clamp(-axis.offset, 0, axis.size);
    after = std::clamp(axis.offset + axis.size - axis.count, 0, axis.size - before);
  }
  count = axis.size - before - after;
  // Until `pick` or `weigh` has run, `starts` holds positions on the resized axis.
  starts.resize(count);
  for (int i = 0; i < count; ++i)
    starts[i] = axis.first + position_inside(axis.offset + before + i, axis.count, pass.border);
  if (axis.flipped) {
    std::reverse(starts.begin(), starts.end());
    std::swap(before, after);
  }
  origin = 0;
  extent = width = 1;
  if (!count) return;

  if (axis.resized == axis.length || pass.filter == Filter::nearest)
    pick(axis, axis.resized != axis.length);
  else
    weigh(axis, pass.filter, shrink);
  auto [lowest, highest] = std::minmax_element(starts.begin(), starts.end());
  origin = *lowest;
  extent = *highest + width - origin;
  for (int& start : starts) start -= origin;
}

void Taps::pick(const Axis& axis, bool nearest) {
  if (nearest) {
    // Pillow steps by adding, and its rounding decides the ties. A mask must get the very same pixels.
    double scale = double(axis.length) / axis.resized, at = scale / 2;
    nearest_.resize(axis.count);
    for (int i = 0; i < axis.first + axis.count; ++i, at += scale)
      if (i >= axis.first) nearest_[i - axis.first] = std::min(int(at), axis.length - 1);
    for (int& start : starts) start = nearest_[start - axis.first];
  }
  for (int& start : starts) start = axis.start + (axis.mirrored ? axis.length - 1 - start : start);
}

void Taps::weigh(const Axis& axis, Filter filter, int shrink) {
  double begin = double(axis.start) / shrink, end = double(axis.start + axis.length) / shrink;
  int lowest = int(begin), limit = int(std::ceil(end));
  double scale = (end - begin) / axis.resized, spread = std::max(scale, 1.0), per_input = 1 / spread;
  double support = spread * (filter == Filter::bicubic ? 2 : 1);
  // An input that the crop's edge cuts through counts by the part of it that is inside.
  double lowest_share = lowest + 1 - begin, highest_share = end - (limit - 1);

  width = std::min(int(std::ceil(2 * support)), limit - lowest);
  weights.assign(size_t(count) * pitch(), 0);
  sums_.resize(width);
  for (int i = 0; i < count; ++i) {
    double along = (starts[i] + 0.5) * scale, centre = axis.mirrored ? end - along : begin + along;
    int start = starts[i] = std::clamp(int(centre - support + 0.5), lowest, limit - width);
    double sum = 0;
    for (int k = 0; k < width; ++k) {
      double w = weight(filter, (start + k + 0.5 - centre) * per_input);
      if (start + k == lowest) w *= lowest_share;
      if (start + k == limit - 1) w *= highest_share;
      sums_[k] = sum += w;
    }
    // Rounding the running sum makes the weights add up to exactly one, however many there are.
    constexpr int one = 1 << kWeightBits;
    double unit = one / sum;
    int16_t* out = weights.data() + size_t(i) * pitch();
    for (int k = 0, given = 0; k < width; ++k) {
      int due = int(sums_[k] * unit + (one + 0.5)) - one;
      out[k] = int16_t(due - given);
      given = due;
    }
  }
}

}  // namespace stoker
