#include "png.h"

#include "header.h"

#ifdef STOKER_PNG
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <string_view>

namespace stoker {
namespace {

enum ColourType { kGrey = 0, kRgb = 2, kPalette = 3, kGreyAlpha = 4, kRgba = 6 };
constexpr size_t kSignature = 8, kFirstBody = 16, kFraming = 12;

int samples_of(int type) {
  return type == kGrey || type == kPalette ? 1
         : type == kGreyAlpha              ? 2
         : type == kRgb                    ? 3
         : type == kRgba                   ? 4
                                           : 0;
}

// Calls `each(name, body)` up to the end chunk. False where it does, or the file is cut short.
template <class Each>
bool for_each_chunk(Bytes file, Each each) {
  for (size_t at = kSignature; file.size - at >= kFraming;) {
    Bytes body{file.data + at + 8, big_endian(file.data + at, 4)};
    if (body.size > file.size - at - kFraming) return false;
    std::string_view name(reinterpret_cast<const char*>(body.data - 4), 4);
    if (name == "IEND") return true;
    if (!each(name, body)) return false;
    at += body.size + kFraming;
  }
  return false;
}

// Chunks that neither change the pixels nor hold an orientation, and that Pillow takes without complaint.
bool is_harmless(std::string_view name, Bytes body) {
  std::string_view text(reinterpret_cast<const char*>(body.data), body.size);
  if (name == "tEXt")
    return text.substr(0, 3) != "Raw" && text.substr(0, 4) != "exif" && text.substr(0, 3) != "XML";
  return name == "tIME" || name == "bKGD" || name == "sBIT" || (name == "gAMA" && body.size == 4) ||
         (name == "cHRM" && body.size == 32) || (name == "sRGB" && body.size == 1) ||
         (name == "pHYs" && body.size == 9);
}

// A pixel's samples side by side. The compiler maps these to whatever vector instructions are always there.
typedef int16_t Samples __attribute__((vector_size(16)));
typedef uint8_t SampleBytes __attribute__((vector_size(8)));

inline Samples samples_at(const uint8_t* at) {
  SampleBytes bytes;
  std::memcpy(&bytes, at, sizeof bytes);
  return __builtin_convertvector(bytes, Samples);
}

inline Samples either(Samples condition, Samples yes, Samples no) {
  return (condition & yes) | (~condition & no);
}
inline Samples magnitude(Samples x) { return (x ^ (x >> 15)) - (x >> 15); }

inline Samples paeth(Samples left, Samples above, Samples corner) {
  Samples to_left = magnitude(above - corner), to_above = magnitude(left - corner);
  Samples to_corner = magnitude(left + above - corner - corner);
  return either((to_left > to_above) | (to_left > to_corner), either(to_above > to_corner, corner, above),
                left);
}

// Reads up to 7 bytes past the rows.
template <int kSamples, class Predict>
void add_predictions(uint8_t* row, const uint8_t* above, size_t n, Predict predict) {
  Samples left{}, corner{};
  for (size_t at = 0; at < n; at += kSamples) {
    Samples up = samples_at(above + at);
    left = (samples_at(row + at) + predict(left, up, corner)) & 255;
    corner = up;
    SampleBytes bytes = __builtin_convertvector(left, SampleBytes);
    std::memcpy(row + at, &bytes, kSamples);
  }
}

template <int kSamples>
void unfilter(int filter, uint8_t* row, const uint8_t* above, size_t n) {
  if (filter == 1) add_predictions<kSamples>(row, above, n, [](auto left, auto, auto) { return left; });
  if (filter == 2)
    for (size_t at = 0; at < n; ++at) row[at] += above[at];
  if (filter == 3)
    add_predictions<kSamples>(row, above, n, [](auto left, auto up, auto) { return (left + up) >> 1; });
  if (filter == 4) add_predictions<kSamples>(row, above, n, [](auto... around) { return paeth(around...); });
}

}  // namespace

std::string png_library() { return std::string("zlib ") + zlibVersion(); }

bool read_png_header(Bytes file, Header& header) {
  if (file.size < kFirstBody + 13 || std::memcmp(file.data, "\x89PNG\r\n\x1a\n\0\0\0\rIHDR", kFirstBody))
    return false;
  const uint8_t* fields = file.data + kFirstBody;
  uint32_t width = big_endian(fields, 4), height = big_endian(fields + 4, 4);
  int type = fields[9];
  if (std::max(width, height) > (1 << 24) || fields[8] != 8 || !samples_of(type) ||
      big_endian(fields + 10, 3))
    return false;
  header.size = {int(height), int(width)};
  bool has_palette = false, data_began = false, data_ended = false;
  return for_each_chunk(file, [&](std::string_view name, Bytes body) {
    // The pixels have a checksum of their own, which inflating checks.
    if (name == "IDAT") return data_began = !data_ended && (type != kPalette || has_palette);
    data_ended = data_began;
    if (crc32(0, body.data - 4, uInt(body.size + 4)) != big_endian(body.data + body.size, 4)) return false;
    if (name == "PLTE") return has_palette = !data_began && body.size <= 768 && body.size % 3 == 0;
    if (name == "tRNS") return type == kPalette || body.size == 2u * samples_of(type);
    return body.data == fields || is_harmless(name, body);
  });
}

struct PngDecoder::State {
  z_stream stream{};
  bool ready = inflateInit(&stream) == Z_OK;
  Scratch colours;

  ~State() { inflateEnd(&stream); }
};

PngDecoder::PngDecoder() : state_(new State) {}

bool PngDecoder::decode(Bytes file, Rect rect, Scratch& memory, Pixels& pixels) {
  const uint8_t* fields = file.data + kFirstBody;
  int width = big_endian(fields, 4), height = big_endian(fields + 4, 4), type = fields[9],
      samples = samples_of(type);
  size_t pitch = size_t(width) * samples + 1, size = pitch * height;
  z_stream& stream = state_->stream;
  if (size > INT_MAX || !state_->ready || inflateReset(&stream) != Z_OK) return false;

  // zlib takes its fast loop only while there is room for its longest match.
  constexpr size_t slack = 260;
  uint8_t* zeros = memory.reserve(pitch + size + slack);
  uint8_t* data = zeros + pitch;
  std::memset(zeros, 0, pitch);
  stream.next_out = data;
  stream.avail_out = uInt(size + slack);
  int status = Z_OK;
  Bytes palette;
  for_each_chunk(file, [&](std::string_view name, Bytes body) {
    if (name == "PLTE") palette = body;
    if (name != "IDAT") return true;
    stream.next_in = body.data;
    stream.avail_in = uInt(body.size);
    status = inflate(&stream, Z_FINISH);
    return status == Z_BUF_ERROR;
  });
  if (status != Z_STREAM_END || stream.avail_out != slack) return false;

  auto undo = samples == 1   ? unfilter<1>
              : samples == 2 ? unfilter<2>
              : samples == 3 ? unfilter<3>
                             : unfilter<4>;
  for (int y = 0; y < height; ++y) {
    uint8_t* row = data + y * pitch + 1;
    if (row[-1] > 4) return false;
    if (y < rect.top + rect.height) undo(row[-1], row, row - pitch, size_t(rect.left + rect.width) * samples);
  }
  pixels = Pixels{data + 1, {height, width}, samples < 3 ? 1 : 3, ptrdiff_t(pitch), samples, 1}.part(rect);
  if (type != kPalette) return true;

  uint8_t table[768] = {};
  std::copy_n(palette.data, palette.size, table);
  uint8_t* colours = state_->colours.reserve(3 * pixels.size.area());
  uint8_t* out = colours;
  for (int y = 0; y < rect.height; ++y)
    for (int x = 0; x < rect.width; ++x, out += 3)
      std::memcpy(out, table + 3 * pixels.data[y * pitch + x], 3);
  pixels = {colours, pixels.size, 3, 3 * ptrdiff_t(rect.width), 3, 1};
  return true;
}

void PngDecoder::trim() { state_->colours.trim(); }

#else
namespace stoker {

struct PngDecoder::State {};
std::string png_library() { return ""; }
bool read_png_header(Bytes, Header&) { return false; }
PngDecoder::PngDecoder() = default;
bool PngDecoder::decode(Bytes, Rect, Scratch&, Pixels&) { return false; }
void PngDecoder::trim() {}

#endif

PngDecoder::~PngDecoder() = default;

}  // namespace stoker
