// Decodes the common kinds of PNG: 8 bits a sample, not interlaced. For small files, opening them in Pillow
// costs several times what decoding does, and holds the GIL.
#pragma once

#include <string>

#include "pixels.h"

namespace stoker {

// Empty where the kernel was built without zlib.
std::string png_library();

class PngDecoder {
 public:
  PngDecoder();
  ~PngDecoder();

  // `file` has passed read_png_header. The pixels are grey or RGB, and last until the next call.
  bool decode(Bytes file, Rect rect, Scratch& memory, Pixels& pixels);
  void trim();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker
