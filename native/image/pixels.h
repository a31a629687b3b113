// The plain types that the parts of the kernel pass to each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace stoker {

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;
};

struct Size {
  int height = 0, width = 0;
  int64_t area() const { return int64_t(height) * width; }
};

struct Rect {
  int top, left, height, width;
};

// 8-bit pixels, either in planes (pixel_step is 1) or interleaved (channel_step is 1).
struct Pixels {
  const uint8_t* data = nullptr;
  Size size;
  int channels = 0;
  ptrdiff_t row_step = 0, pixel_step = 0, channel_step = 0;

  Pixels part(Rect rect) const {
    return {data + rect.top * row_step + rect.left * pixel_step,
            {rect.height, rect.width},
            channels,
            row_step,
            pixel_step,
            channel_step};
  }
};

constexpr int kMostChannels = 4;

inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// Memory that one thread keeps from image to image, since fresh pages cost more than filling them does.
class Scratch {
 public:
  // At least `size` bytes, aligned to a cache line. Earlier contents are lost.
  uint8_t* reserve(size_t size) {
    if (size > size_ || !lines_) {
      lines_.reset();
      size_t count = (size + size / 4) / sizeof(Line) + 1;
      lines_.reset(new Line[count]);
      size_ = count * sizeof(Line);
    }
    return reinterpret_cast<uint8_t*>(lines_.get());
  }

  // One huge image must not raise a thread's memory for good.
  void trim() {
    if (size_ > (8 << 20)) lines_.reset();
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t size_ = 0;
};

}  // namespace stoker
