#include "program.h"

#include <new>

#include "jpeg.h"
#include "png.h"

namespace stoker {
namespace {

struct Workspace {
  std::vector<Pass> passes;
  JpegDecoder jpeg;
  PngDecoder png;
  Resampler resampler;
  Scratch decoded, grey, between[2];
};

Workspace& workspace() {
  thread_local auto mine = std::make_unique<Workspace>();
  return *mine;
}

bool plan_passes(const Program& program, Image& image, uint64_t key, std::vector<Pass>& passes) {
  if (image.kind == Image::Kind::unread)
    image.kind = read_jpeg_header(image.file, image.header)  ? Image::Kind::jpeg
                 : read_png_header(image.file, image.header) ? Image::Kind::png
                                                             : Image::Kind::declined;
  int orientation = program.exif ? image.header.orientation : 1;
  return image.kind != Image::Kind::declined &&
         plan(program.steps, image.header.size, orientation, key, program.max_pixels, passes);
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

bool run_passes(const Program& program, const Image& image, uint8_t* out, Workspace& work) {
  int shrink = image.kind == Image::Kind::jpeg ? shrink_for(work.passes[0], image.header.unevenness) : 1;
  Rect rect = work.resampler.prepare(work.passes[0], shrink);
  Pixels pixels;
  if (image.kind == Image::Kind::pixels) {
    pixels = image.pixels.part(rect);
  } else {
    bool decoded = image.kind == Image::Kind::jpeg
                       ? work.jpeg.decode(image.file, image.header.size, shrink, rect, work.decoded, pixels)
                       : work.png.decode(image.file, rect, work.decoded, pixels);
    if (!decoded) return false;
    if (pixels.channels == 3 && program.channels == 1) pixels = to_grey(pixels, work.grey);
  }
  if (pixels.channels != 1 && pixels.channels != program.channels) return false;

  static const Conversion unconverted;
  for (size_t next = 1; next < work.passes.size(); ++next) {
    Size size = work.passes[next - 1].size();
    uint8_t* planes = work.between[next % 2].reserve(size.area() * program.channels);
    work.resampler.run(*program.loops, pixels, {planes, program.channels, &unconverted});
    rect = work.resampler.prepare(work.passes[next], 1);
    pixels = Pixels{planes, size, program.channels, size.width, 1, ptrdiff_t(size.area())}.part(rect);
  }
  work.resampler.run(*program.loops, pixels, {out, program.channels, &program.conversion});
  return true;
}

}  // namespace

Size Program::measure(Image& image, uint64_t key) const {
  std::vector<Pass>& passes = workspace().passes;
  return plan_passes(*this, image, key, passes) ? passes.back().size() : Size{};
}

bool Program::run(Image& image, uint64_t key, uint8_t* out, Size size) const {
  Size planned = measure(image, key);
  if (!planned.area() || planned.height != size.height || planned.width != size.width) return false;
  try {
    return run_passes(*this, image, out, workspace());
  } catch (const std::bad_alloc&) {
    return false;
  }
}

bool Program::skim(Image& image, uint64_t key) const {
  Workspace& work = workspace();
  if (!plan_passes(*this, image, key, work.passes) || image.kind != Image::Kind::jpeg) return false;
  Rect rect = work.resampler.prepare(work.passes[0], 1);
  return work.jpeg.skim(image.file, rect.top + rect.height);
}

void trim_workspace() {
  Workspace& work = workspace();
  work.jpeg.trim();
  work.png.trim();
  work.resampler.trim();
  for (Scratch* scratch : {&work.decoded, &work.grey, &work.between[0], &work.between[1]}) scratch->trim();
}

}  // namespace stoker
