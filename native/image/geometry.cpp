#include "geometry.h"

#include <algorithm>
#include <cmath>

namespace stoker {
namespace {

constexpr int64_t kLongestSide = 1 << 28;

// The stream of stoker.core.keys.uniform.
struct Draws {
  uint64_t key;
  int first;

  double operator[](int index) const {
    uint64_t x = key + uint64_t(first + index + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
    return double((x ^ (x >> 31)) >> 11) * 0x1p-53;
  }
};

// Halves go to the even side, as in Python.
int rounded(double value) { return int(std::nearbyint(std::min(value, double(2 * kLongestSide)))); }

Axis whole(int length, bool mirrored) { return {0, length, mirrored, length, 0, length, 0, length, false}; }

class Planner {
 public:
  explicit Planner(std::vector<Pass>& passes) : passes_(passes) {}

  bool apply(const Step& step, Draws draws) {
    switch (step.kind) {
      case Step::Kind::resize: return resize(step);
      case Step::Kind::center_crop: center_crop(step); return true;
      case Step::Kind::random_crop: return random_crop(step, draws);
      case Step::Kind::random_resized_crop: return random_resized_crop(step, draws);
      case Step::Kind::horizontal_flip:
      case Step::Kind::vertical_flip:
        if (draws[0] < step.probability) flip(step.kind == Step::Kind::vertical_flip ? pass().y : pass().x);
        return true;
    }
    return false;
  }

 private:
  Pass& pass() { return passes_.back(); }
  bool untouched() { return !pass().resized && !pass().padded; }

  void begin_pass() {
    Size size = pass().size();
    passes_.push_back({whole(size.height, false), whole(size.width, false)});
  }

  void flip(Axis& axis) {
    bool& which = untouched() ? axis.mirrored : axis.flipped;
    which = !which;
  }

  void crop(Axis& axis, int at, int size) {
    if (axis.flipped) at = axis.size - at - size;
    if (pass().padded) {
      axis.offset += at;
    } else if (pass().resized) {
      axis.first += at;
      axis.count = size;
    } else {
      axis.start += axis.mirrored ? axis.length - at - size : at;
      axis.length = axis.resized = axis.count = size;
    }
    axis.size = size;
  }

  void crop(Rect rect, const Step& step) {
    Size now = pass().size();
    if (rect.top < 0 || rect.left < 0 || rect.top + rect.height > now.height ||
        rect.left + rect.width > now.width) {
      if (pass().padded) begin_pass();
      pass().padded = true;
      pass().border = step.border;
      pass().fill = step.fill;
    }
    crop(pass().y, rect.top, rect.height);
    crop(pass().x, rect.left, rect.width);
  }

  bool resize(int64_t height, int64_t width, Filter filter) {
    if (std::min(height, width) < 1 || std::max(height, width) > kLongestSide) return false;
    if (height == pass().y.size && width == pass().x.size) return true;
    if (!untouched()) begin_pass();
    Pass& p = pass();
    p.resized = true;
    p.filter = filter;
    p.y.resized = p.y.count = p.y.size = int(height);
    p.x.resized = p.x.count = p.x.size = int(width);
    return true;
  }

  bool resize(const Step& step) {
    if (step.size.height) return resize(step.size.height, step.size.width, step.filter);
    auto [height, width] = pass().size();
    int64_t shorter = std::min(height, width), longer = std::max(height, width);
    if (step.short_side) {
      longer = step.short_side * longer / shorter;
      shorter = step.short_side;
    }
    if (step.max_size && (longer > step.max_size || !step.short_side)) {
      shorter = step.max_size * shorter / longer;
      longer = step.max_size;
    }
    return width <= height ? resize(longer, shorter, step.filter) : resize(shorter, longer, step.filter);
  }

  void center_crop(const Step& step) {
    auto at = [](int have, int want) {
      return want > have ? (have - want) / 2 : rounded((have - want) / 2.0);
    };
    auto [height, width] = step.size;
    crop({at(pass().y.size, height), at(pass().x.size, width), height, width}, step);
  }

  bool random_crop(const Step& step, Draws draws) {
    auto place = [&](int have, int want, int before, int after, double draw, int& at) {
      int slack = have + before + after - want;
      if (slack < 0 && step.pad_if_needed) {
        slack = -slack;
        before += slack;
      }
      at = int(draw * (slack + 1)) - before;
      return slack >= 0;
    };
    auto [left, top, right, bottom] = step.padding;
    Rect rect{0, 0, step.size.height, step.size.width};
    if (!place(pass().y.size, rect.height, top, bottom, draws[0], rect.top) ||
        !place(pass().x.size, rect.width, left, right, draws[1], rect.left))
      return false;
    crop(rect, step);
    return true;
  }

  Rect random_rectangle(const Step& step, Draws draws) {
    auto [height, width] = pass().size();
    double low = std::log(step.ratio[0]), high = std::log(step.ratio[1]);
    for (int attempt = 1; attempt <= 10; ++attempt) {
      double share = step.scale[0] + (step.scale[1] - step.scale[0]) * draws[2 * attempt];
      double area = double(pass().size().area()) * share;
      double ratio = std::exp(low + (high - low) * draws[2 * attempt + 1]);
      int w = rounded(std::sqrt(area * ratio)), h = rounded(std::sqrt(area / ratio));
      if (0 < w && w <= width && 0 < h && h <= height)
        return {int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w};
    }
    int h = std::clamp(rounded(width / step.ratio[0]), 1, height);
    int w = std::clamp(rounded(height * step.ratio[1]), 1, width);
    return {(height - h) / 2, (width - w) / 2, h, w};
  }

  bool random_resized_crop(const Step& step, Draws draws) {
    crop(random_rectangle(step, draws), step);
    return resize(step.size.height, step.size.width, step.filter);
  }

  std::vector<Pass>& passes_;
};

}  // namespace

bool plan(const std::vector<Step>& steps, Size stored, int orientation, uint64_t key, int64_t max_pixels,
          std::vector<Pass>& passes) {
  if (stored.area() < 1 || stored.area() > max_pixels || std::max(stored.height, stored.width) > kLongestSide)
    return false;
  bool last_row_first = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  bool last_column_first = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  Axis rows = whole(stored.height, last_row_first), columns = whole(stored.width, last_column_first);
  passes.clear();
  passes.push_back(orientation >= 5 ? Pass{columns, rows, true} : Pass{rows, columns});
  Planner planner(passes);
  for (const Step& step : steps)
    if (!planner.apply(step, {key, step.first_draw})) return false;
  return std::all_of(passes.begin(), passes.end(),
                     [&](const Pass& p) { return p.size().area() <= max_pixels; });
}

}  // namespace stoker
