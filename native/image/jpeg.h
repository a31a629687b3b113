// Decodes one rectangle of a JPEG file.
#pragma once

#include <string>

#include "pixels.h"
#include "scan_index.h"

namespace stoker {

// Empty where the kernel was built without libjpeg-turbo.
std::string jpeg_library();

class JpegDecoder {
 public:
  JpegDecoder();
  ~JpegDecoder();

  // `rect` is a part of the image after shrinking by 1, 2, 4 or 8. The pixels are grey or RGB, and lie in
  // `memory`. False where the file is declined.
  bool decode(Bytes file, Size stored, int shrink, Rect rect, ScanIndex& index, Scratch& memory, Pixels& pixels);
  // For benchmarks: libjpeg-turbo's Huffman decoding of the first `rows` rows, and nothing else.
  bool skim(Bytes file, int rows);
  void trim();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker
