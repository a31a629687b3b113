// What is known of a file before it is decoded. Anything unusual is declined, and so left to Pillow.
#pragma once

#include "pixels.h"

namespace stoker {

struct Header {
  Size size;
  int orientation = 1;
  int unevenness = 1;  // how much coarser a JPEG's colour is in one direction than in the other: 2 for 4:2:2
};

// Walks the markers to the main image's end, since a decoder that stops early would miss a cut-off file.
bool read_jpeg_header(Bytes file, Header& header);
bool read_png_header(Bytes file, Header& header);

// The marker that ends the coded data at `at`, or `end`. Restart markers are part of the data.
const uint8_t* end_of_scan(const uint8_t* at, const uint8_t* end);

inline uint32_t big_endian(const uint8_t* at, int bytes) {
  uint32_t value = 0;
  for (int i = 0; i < bytes; ++i) value = value << 8 | at[i];
  return value;
}

}  // namespace stoker
