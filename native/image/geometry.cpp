#include "geometry.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stoker {
namespace {

constexpr int64_t kLongestSide = 1 << 28;
// A warp numbers its pixels in 32 bits, and holds coordinates in 32.32 fixed point.
constexpr double kMostWarped = 1 << 30, kFarthestWarped = 1 << 29;
constexpr double kRadiansPerDegree = 3.14159265358979323846 / 180;

// Halves go to the even side, as in Python.
int rounded(double value) { return int(std::nearbyint(std::min(value, double(2 * kLongestSide)))); }

Axis whole(int length, bool mirrored) { return {0, length, mirrored, length, 0, length, 0, length, false}; }

class Planner {
 public:
  Planner(std::vector<Pass>& passes, int64_t max_pixels) : passes_(passes), max_pixels_(max_pixels) {}

  bool apply(const std::vector<Step>& steps, uint64_t key) {
    for (const Step& step : steps)
      if (!apply(step, {key, step.first_draw}) || size().area() > max_pixels_) return false;
    return true;
  }

 private:
  bool apply(const Step& step, Draws draws) {
    switch (step.kind) {
      case Step::Kind::resize: return resize(step);
      case Step::Kind::center_crop:
      case Step::Kind::processor_crop: center_crop(step); return true;
      case Step::Kind::random_crop: return random_crop(step, draws);
      case Step::Kind::random_resized_crop: return random_resized_crop(step, draws);
      case Step::Kind::horizontal_flip:
      case Step::Kind::vertical_flip:
        if (draws[0] < step.probability) flip(step.kind == Step::Kind::vertical_flip);
        return true;
      case Step::Kind::pad: return pad(step);
      case Step::Kind::scale_jitter: return scale_jitter(step, draws);
      case Step::Kind::random_shortest_size: return random_shortest_size(step, draws);
      case Step::Kind::letterbox: return letterbox(step);
      case Step::Kind::aspect_buckets: return aspect_buckets(step, draws);
      case Step::Kind::affine: return affine(step, draws);
      case Step::Kind::adjust: add(step.operation, step).amount = step.amount.at(draws[0]); return true;
      case Step::Kind::blur: add(Operation::blur, step).amount = step.amount.at(draws[0]); return true;
      case Step::Kind::erase: erase(step, draws); return true;
      case Step::Kind::choice: return choose(step, draws);
    }
    return false;
  }

  Pass& pass() { return passes_.back(); }
  Size size() { return pass().size_after_effects(); }
  bool untouched() { return !pass().resized && !pass().padded; }

  void begin_pass() { passes_.push_back({whole(size().height, false), whole(size().width, false)}); }

  Effect& add(Operation operation, const Step& step) {
    return pass().effects.emplace_back(Effect{operation, &step, size()});
  }

  bool choose(const Step& step, Draws draws) {
    std::vector<double> left;
    if (!step.repeats) left = step.weights;
    const std::vector<double>& weights = step.repeats ? step.weights : left;
    for (int turn = 0; turn < step.count; ++turn) {
      double rest = draws[2 * turn] * std::accumulate(weights.begin(), weights.end(), 0.0);
      size_t chosen = 0;
      for (size_t i = 0; i < weights.size() && rest >= 0; rest -= weights[i++])
        if (weights[i] > 0) chosen = i;
      if (!step.repeats) left[chosen] = 0;
      if (!apply(step.options[chosen], draws.bits(2 * turn + 1))) return false;
    }
    return true;
  }

  void flip(bool vertical) {
    // The other effects treat both directions alike, so the flip can go ahead of them at no cost.
    auto has_direction = [](const Effect& effect) {
      return effect.operation == Operation::warp || effect.operation == Operation::erase;
    };
    if (std::any_of(pass().effects.begin(), pass().effects.end(), has_direction)) begin_pass();
    Axis& axis = vertical ? pass().y : pass().x;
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
    Size now = size();
    if (!pass().effects.empty()) begin_pass();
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
    if (height == size().height && width == size().width) return true;
    if (!untouched() || !pass().effects.empty()) begin_pass();
    Pass& p = pass();
    p.resized = true;
    p.filter = filter;
    p.y.resized = p.y.count = p.y.size = int(height);
    p.x.resized = p.x.count = p.x.size = int(width);
    return true;
  }

  bool resize(const Step& step) {
    if (step.size.height) return resize(step.size.height, step.size.width, step.filter);
    auto [height, width] = size();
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
    auto at = [&](int have, int want) {
      if (step.kind == Step::Kind::processor_crop) return (have - want - (want > have && step.pads_before)) / 2;
      return want > have ? (have - want) / 2 : rounded((have - want) / 2.0);
    };
    auto [height, width] = step.size;
    crop({at(size().height, height), at(size().width, width), height, width}, step);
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
    if (!place(size().height, rect.height, top, bottom, draws[0], rect.top) ||
        !place(size().width, rect.width, left, right, draws[1], rect.left))
      return false;
    crop(rect, step);
    return true;
  }

  Rect random_rectangle(const Step& step, Draws draws) {
    auto [height, width] = size();
    double low = std::log(step.ratio[0]), high = std::log(step.ratio[1]);
    for (int attempt = 1; attempt <= 10; ++attempt) {
      double share = step.scale[0] + (step.scale[1] - step.scale[0]) * draws[2 * attempt];
      double area = double(size().area()) * share;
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

  // Negative padding crops. That comes first, so that nothing is reflected from what it cuts off.
  bool pad(const Step& step) {
    for (bool cuts : {true, false}) {
      std::array<int, 4> sides = step.padding;
      for (int& side : sides) side = cuts ? std::min(side, 0) : std::max(side, 0);
      auto [left, top, right, bottom] = sides;
      Rect rect{-top, -left, size().height + top + bottom, size().width + left + right};
      if (std::min(rect.height, rect.width) < 1 || std::max(rect.height, rect.width) > kLongestSide)
        return false;
      if (left || top || right || bottom) crop(rect, step);
    }
    return true;
  }

  template <class Real>
  bool scale_by(Real factor, Filter filter) {
    auto scaled = [&](int side) { return int64_t(std::clamp<Real>(Real(side) * factor, 1, 2 * kLongestSide)); };
    return resize(scaled(size().height), scaled(size().width), filter);
  }

  bool scale_jitter(const Step& step, Draws draws) {
    double fit = std::min(double(step.size.height) / size().height, double(step.size.width) / size().width);
    // In single precision, as torchvision does, which decides whether an exact fit loses a pixel.
    return scale_by(float(fit) * float(step.scale[0] + (step.scale[1] - step.scale[0]) * draws[0]), step.filter);
  }

  bool random_shortest_size(const Step& step, Draws draws) {
    auto [height, width] = size();
    double factor = step.amount.at(draws[0]) / std::min(height, width);
    if (step.max_size) factor = std::min(factor, double(step.max_size) / std::max(height, width));
    return scale_by(factor, step.filter);
  }

  bool letterbox(const Step& step) {
    auto [height, width] = step.size;
    double fit = std::min(double(height) / size().height, double(width) / size().width);
    int h = std::max(rounded(size().height * fit), 1), w = std::max(rounded(size().width * fit), 1);
    if (!resize(h, w, step.filter)) return false;
    crop({(h - height) / 2, (w - width) / 2, height, width}, step);
    return true;
  }

  bool aspect_buckets(const Step& step, Draws draws) {
    double have_height = size().height, have_width = size().width;
    auto apart = [](double a, double b) { return std::max(a, b) / std::min(a, b); };
    auto distance = [&](std::array<int, 2> sides) {
      return std::pair(apart(have_height * sides[1], have_width * sides[0]),
                       apart(have_height * have_width, double(sides[0]) * sides[1]));
    };
    auto [height, width] = *std::min_element(step.sizes.begin(), step.sizes.end(),
                                             [&](auto a, auto b) { return distance(a) < distance(b); });
    double cover = std::max(height / have_height, width / have_width);
    int h = std::max(rounded(have_height * cover), height), w = std::max(rounded(have_width * cover), width);
    if (!resize(h, w, step.filter) || size().area() > max_pixels_) return false;
    auto at = [&](int slack, double draw) { return step.centered ? rounded(slack / 2.0) : int(draw * (slack + 1)); };
    crop({at(h - height, draws[0]), at(w - width, draws[1]), height, width}, step);
    return true;
  }

  bool affine(const Step& step, Draws draws) {
    auto [height, width] = size();
    auto shift = [&](const Amount& amount, double draw, int side) {
      double pixels = amount.at(draw) * (step.relative ? side : 1);
      if (step.rounding == Rounding::none) return pixels;
      return step.rounding == Rounding::nearest ? std::nearbyint(pixels) : std::trunc(pixels);
    };
    double angle = step.angle.at(draws[0]) * kRadiansPerDegree, zoom = step.zoom.at(draws[1]);
    double shift_x = shift(step.shift_x, draws[2], width), shift_y = shift(step.shift_y, draws[3], height);
    double slant_x = std::tan(step.shear_x.at(draws[4]) * kRadiansPerDegree);
    double slant_y = std::tan(step.shear_y.at(draws[5]) * kRadiansPerDegree);
    // Rounded, so that a quarter turn is exact.
    double cos = std::nearbyint(std::cos(angle) * 1e15) / 1e15;
    double sin = std::nearbyint(std::sin(angle) * 1e15) / 1e15;
    // Undoes the turn, then the vertical shear, then the horizontal one.
    double d = slant_y * cos - sin, e = slant_y * sin + cos, a = cos + slant_x * d, b = sin + slant_x * e;
    a /= zoom, b /= zoom, d /= zoom, e /= zoom;
    double cx = step.center.empty() ? width / 2.0 : step.center[0];
    double cy = step.center.empty() ? height / 2.0 : step.center[1];
    double c = cx - a * (cx + shift_x) - b * (cy + shift_y), f = cy - d * (cx + shift_x) - e * (cy + shift_y);

    double h = height, w = width;
    if (step.expand) {
      auto extent = [](double origin, double p, double q) {
        return std::ceil(origin + std::max(p, 0.0) + std::max(q, 0.0)) -
               std::floor(origin + std::min(p, 0.0) + std::min(q, 0.0));
      };
      bool exact = a * b == 0 && step.center.empty();  // a quarter turn needs no room for half pixels
      w = extent(exact ? 0 : c, a * width, b * height), h = extent(exact ? 0 : f, d * width, e * height);
      c -= a * (w - width) / 2 + b * (h - height) / 2;
      f -= d * (w - width) / 2 + e * (h - height) / 2;
    }
    // Written so that a NaN fails too.
    if (!(h >= 1 && w >= 1 && (h + 8) * (w + 8) <= kMostWarped && (height + 8.0) * (width + 8) <= kMostWarped &&
          std::abs(a) * w + std::abs(b) * h + std::abs(c) <= kFarthestWarped &&
          std::abs(d) * w + std::abs(e) * h + std::abs(f) <= kFarthestWarped))
      return false;
    Effect& effect = add(Operation::warp, step);
    effect.size = {int(h), int(w)};
    effect.matrix = {a, b, c, d, e, f};
    return true;
  }

  void erase(const Step& step, Draws draws) {
    auto [height, width] = size();
    double low = std::log(step.ratio[0]), high = std::log(step.ratio[1]);
    for (int attempt = 1; attempt <= 10; ++attempt) {
      double share = step.scale[0] + (step.scale[1] - step.scale[0]) * draws[2 * attempt];
      double area = double(size().area()) * share;
      double ratio = std::exp(low + (high - low) * draws[2 * attempt + 1]);
      int h = rounded(std::sqrt(area * ratio)), w = rounded(std::sqrt(area / ratio));
      if (h >= height || w >= width) continue;
      Effect& effect = add(Operation::erase, step);
      effect.patch = {int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w};
      effect.key = draws.bits(22);
      return;
    }
  }

  std::vector<Pass>& passes_;
  int64_t max_pixels_;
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
  return Planner(passes, max_pixels).apply(steps, key);
}

}  // namespace stoker
