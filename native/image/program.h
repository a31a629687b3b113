// Takes one image from its bytes to its place in the batch. Nothing here knows of Python.
#pragma once

#include "header.h"
#include "resample.h"

namespace stoker {

struct Image {
  enum class Kind { declined, unread, jpeg, png, pixels };
  Kind kind = Kind::declined;
  Bytes file;
  Header header;
  Pixels pixels;

  static Image of(Bytes file) { return {Kind::unread, file, {}, {}}; }
  static Image of(Pixels pixels) { return {Kind::pixels, {}, {pixels.size}, pixels}; }
};

// Whatever it cannot do it declines, without a reason: the Python code does it instead, or words the error.
struct Program {
  std::vector<Step> steps;
  int channels = 3;
  bool exif = true;
  int64_t max_pixels = 0;
  Conversion conversion;
  const Loops* loops = &plain_loops;

  // The size of the result, or zeros.
  Size measure(Image& image, uint64_t key) const;
  // Writes the result, which must have the given size, as contiguous CHW.
  bool run(Image& image, uint64_t key, uint8_t* out, Size size) const;
  // A yardstick: only libjpeg-turbo's own Huffman decoding, down to the crop's last row.
  bool skim(Image& image, uint64_t key) const;
};

// Frees what an unusually large image made this thread allocate.
void trim_workspace();

}  // namespace stoker
