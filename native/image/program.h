// Takes one image from its bytes to its place in the batch. Nothing here knows of Python.
#pragma once

#include <optional>

#include "header.h"
#include "resample.h"
#include "scan_index.h"

namespace stoker {

struct Image {
  enum class Kind { declined, unread, jpeg, png, pixels };
  Kind kind = Kind::declined;
  Bytes file;
  Header header;
  Pixels pixels;

  static Image of(Bytes file) { return {Kind::unread, file, {}, {}}; }
  static Image of(Pixels pixels) { return {Kind::pixels, {}, {pixels.size}, pixels}; }
  // False where the image is declined.
  bool read_header();
};

// The steps that make one image, and its conversion.
struct Chain {
  std::vector<Step> steps;
  std::vector<Step> erasing;  // after the conversion
  int channels = 3;           // of the result
  Conversion conversion;
};

// Contiguous CHW memory for one result.
struct Place {
  uint8_t* data;
  Size size;
};

// Whatever it cannot do it declines, without a reason: the Python code does it instead, or words the error.
struct Program {
  std::optional<Chain> shared;  // is applied once, and every output starts from its result
  std::vector<Chain> outputs;
  int channels = 3;  // of the decoded image
  bool exif = true;
  int64_t max_pixels = 0;
  const Loops* loops = &plain_loops;
  std::shared_ptr<ScanIndex> index = std::make_shared<ScanIndex>();

  // Gives the size of each output, or zeros.
  void measure(Image& image, uint64_t key, Size* sizes) const;
  // Writes each output, which must have the size of its place.
  bool run(Image& image, uint64_t key, const Place* places) const;
  // A yardstick: only libjpeg-turbo's own Huffman decoding, down to the crop's last row.
  bool skim(Image& image, uint64_t key) const;
};

// Frees what an unusually large image made this thread allocate.
void trim_workspace();

}  // namespace stoker
