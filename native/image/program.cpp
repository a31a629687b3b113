#include "program.h"

#include <algorithm>
#include <new>

#include "canvas.h"
#include "jpeg.h"
#include "png.h"

namespace stoker {
namespace {

struct Workspace {
  std::vector<Pass> shared_passes, erasures;
  std::vector<std::vector<Pass>> passes;  // of each output
  JpegDecoder jpeg;
  PngDecoder png;
  Resampler resampler;
  Canvas canvas;
  Scratch decoded, grey, shared;
};

Workspace& workspace() {
  thread_local auto mine = std::make_unique<Workspace>();
  return *mine;
}

bool plan_passes(const Program& program, Image& image, uint64_t key, Workspace& work) {
  if (!image.read_header()) return false;
  Size size = image.header.size;
  int orientation = program.exif ? image.header.orientation : 1;
  if (program.shared) {
    if (!plan(program.shared->steps, size, orientation, key, program.max_pixels, work.shared_passes))
      return false;
    size = work.shared_passes.back().size_after_effects();
    orientation = 1;
  }
  work.passes.resize(program.outputs.size());
  for (size_t i = 0; i < work.passes.size(); ++i)
    if (!plan(program.outputs[i].steps, size, orientation, key, program.max_pixels, work.passes[i]))
      return false;
  return true;
}

// The DCT is a poor filter, so it shrinks only while twice the output is left for a good one. That goes
// for colour too, which libjpeg keeps as fine as brightness only where it is subsampled evenly.
int shrink_for(const Pass& pass, int unevenness) {
  auto allows = [&](const Axis& axis, int shrink) {
    return axis.length / (2 * shrink * unevenness) >= axis.resized;
  };
  for (int shrink : {8, 4, 2})
    if (pass.filter != Filter::nearest && allows(pass.y, shrink) && allows(pass.x, shrink)) return shrink;
  return 1;
}

// ITU-R 601 luma, in the fixed point that Pillow uses.
Pixels to_grey(const Pixels& in, Scratch& memory) {
  uint8_t* out = memory.reserve(in.size.area());
  Pixels grey{out, in.size, 1, in.size.width, 1, 1};
  for (int y = 0; y < grey.size.height; ++y) {
    const uint8_t* rgb = in.data + y * in.row_step;
    for (int x = 0; x < grey.size.width; ++x, rgb += in.pixel_step)
      *out++ = uint8_t((19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 0x8000) >> 16);
  }
  return grey;
}

// A rectangle of an image that has been shrunk by `shrink`.
struct Window {
  Pixels pixels;
  Rect rect;
  int shrink;

  Pixels part(Rect wanted) const {
    return pixels.part({wanted.top - rect.top, wanted.left - rect.left, wanted.height, wanted.width});
  }
};

// The smallest rectangle that holds all that the first passes can read.
Rect union_of(const std::vector<std::vector<Pass>>& passes, int shrink) {
  int top = INT32_MAX, left = INT32_MAX, bottom = 0, right = 0;
  for (const std::vector<Pass>& each : passes) {
    const Pass& first = each[0];
    const Axis &rows = first.transposed ? first.x : first.y, &columns = first.transposed ? first.y : first.x;
    top = std::min(top, rows.start / shrink);
    left = std::min(left, columns.start / shrink);
    bottom = std::max(bottom, (rows.start + rows.length + shrink - 1) / shrink);
    right = std::max(right, (columns.start + columns.length + shrink - 1) / shrink);
  }
  return {top, left, bottom - top, right - left};
}

bool decode(const Program& program, const Image& image, Window& window, Workspace& work) {
  Pixels& pixels = window.pixels;
  if (image.kind == Image::Kind::pixels) {
    pixels = image.pixels.part(window.rect);
  } else {
    bool decoded = image.kind == Image::Kind::jpeg
                       ? work.jpeg.decode(image.file, image.header.size, window.shrink, window.rect,
                                          *program.index, work.decoded, pixels)
                       : work.png.decode(image.file, window.rect, work.decoded, pixels);
    if (!decoded) return false;
    if (pixels.channels == 3 && program.channels == 1) pixels = to_grey(pixels, work.grey);
  }
  return pixels.channels == 1 || pixels.channels == program.channels;
}

// The resampler must have been prepared for the first pass, and `pixels` be the rectangle that it asked for.
bool run_passes(const Loops& loops, const std::vector<Pass>& passes, Pixels pixels, int channels, Target target,
                Workspace& work) {
  static const Conversion unconverted;
  for (size_t i = 0;; ++i) {
    bool last = i + 1 == passes.size();
    if (last && passes[i].effects.empty()) {
      if (channels != target.channels) return false;
      work.resampler.run(loops, pixels, target);
      return true;
    }
    work.resampler.run(loops, pixels, {work.canvas.start(loops, passes[i].size(), channels), channels, &unconverted});
    for (const Effect& effect : passes[i].effects)
      if (!work.canvas.apply(effect)) return false;
    if (last) return work.canvas.deliver(target);
    pixels = work.canvas.pixels().part(work.resampler.prepare(passes[i + 1], 1));
    channels = pixels.channels;
  }
}

bool run_planned(const Program& program, const Image& image, uint64_t key, const Place* places,
                 Workspace& work) {
  auto shrink_of = [&](const std::vector<Pass>& passes) {
    return image.kind == Image::Kind::jpeg ? shrink_for(passes[0], image.header.unevenness) : 1;
  };
  // With one chain to decode for, the resampler tells the very rectangle that it will read.
  bool prepared = program.shared || program.outputs.size() == 1;
  Window window{{}, {}, 8};
  if (prepared) {
    const std::vector<Pass>& passes = program.shared ? work.shared_passes : work.passes[0];
    window.shrink = shrink_of(passes);
    window.rect = work.resampler.prepare(passes[0], window.shrink);
  } else {
    for (const std::vector<Pass>& passes : work.passes) window.shrink = std::min(window.shrink, shrink_of(passes));
    window.rect = union_of(work.passes, window.shrink);
  }
  if (!decode(program, image, window, work)) return false;

  int channels = program.channels;
  if (const std::optional<Chain>& shared = program.shared) {
    Size size = work.shared_passes.back().size_after_effects();
    uint8_t* planes = work.shared.reserve(size.area() * shared->channels * shared->conversion.item_size);
    if (!run_passes(*program.loops, work.shared_passes, window.pixels, channels,
                    {planes, shared->channels, &shared->conversion}, work))
      return false;
    channels = shared->channels;
    window = {{planes, size, channels, size.width, 1, ptrdiff_t(size.area())}, {0, 0, size.height, size.width}, 1};
    prepared = false;
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const Chain& chain = program.outputs[i];
    Pixels pixels = window.pixels;
    if (!prepared) {
      Rect rect = work.resampler.prepare(work.passes[i][0], window.shrink);
      if (work.resampler.reads_pixels()) pixels = window.part(rect);
    }
    Target target{places[i].data, chain.channels, &chain.conversion};
    if (!run_passes(*program.loops, work.passes[i], pixels, channels, target, work)) return false;
    if (chain.erasing.empty()) continue;
    if (!plan(chain.erasing, places[i].size, 1, key, program.max_pixels, work.erasures)) return false;
    for (const Effect& effect : work.erasures[0].effects)
      if (!erase(effect, target.data, places[i].size, chain.channels, chain.conversion.item_size)) return false;
  }
  return true;
}

}  // namespace

bool Image::read_header() {
  if (kind == Kind::unread)
    kind = read_jpeg_header(file, header) ? Kind::jpeg : read_png_header(file, header) ? Kind::png : Kind::declined;
  return kind != Kind::declined;
}

void Program::measure(Image& image, uint64_t key, Size* sizes) const {
  Workspace& work = workspace();
  bool planned = plan_passes(*this, image, key, work);
  for (size_t i = 0; i < outputs.size(); ++i)
    sizes[i] = planned ? work.passes[i].back().size_after_effects() : Size{};
}

bool Program::run(Image& image, uint64_t key, const Place* places) const {
  Workspace& work = workspace();
  if (!plan_passes(*this, image, key, work)) return false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Size planned = work.passes[i].back().size_after_effects();
    if (planned.height != places[i].size.height || planned.width != places[i].size.width) return false;
  }
  try {
    return run_planned(*this, image, key, places, work);
  } catch (const std::bad_alloc&) {
    return false;
  }
}

bool Program::skim(Image& image, uint64_t key) const {
  Workspace& work = workspace();
  if (!plan_passes(*this, image, key, work) || image.kind != Image::Kind::jpeg) return false;
  Rect rect = work.resampler.prepare(work.passes[0][0], 1);
  return work.jpeg.skim(image.file, rect.top + rect.height);
}

void trim_workspace() {
  Workspace& work = workspace();
  work.jpeg.trim();
  work.png.trim();
  work.resampler.trim();
  work.canvas.trim();
  for (Scratch* scratch : {&work.decoded, &work.grey, &work.shared}) scratch->trim();
}

}  // namespace stoker
