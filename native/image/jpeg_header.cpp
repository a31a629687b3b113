#include <algorithm>
#include <cstring>
#include <string_view>

#include "header.h"

namespace stoker {
namespace {

using namespace std::string_view_literals;

enum Marker {
  SOF0 = 0xC0,
  SOF2 = 0xC2,
  DHT = 0xC4,
  EOI = 0xD9,
  SOS = 0xDA,
  DQT = 0xDB,
  DRI = 0xDD,
  APP0 = 0xE0,
  APP1 = 0xE1,
  APP15 = 0xEF,
  COM = 0xFE
};

// Each scan costs a pass over the whole image, however few bytes it has.
constexpr int kMostScans = 256;
constexpr int kUnknown = -1, kUnusual = -2;

bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

int exif_orientation(std::string_view tiff) {
  bool big = starts_with(tiff, "MM\0*"sv);
  if (tiff.size() < 8 || (!big && !starts_with(tiff, "II*\0"sv))) return kUnusual;
  auto number = [&](size_t at, int bytes) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; ++i) value = value << 8 | uint8_t(tiff[at + (big ? i : bytes - 1 - i)]);
    return value;
  };
  size_t at = number(4, 4);
  if (at + 2 > tiff.size()) return kUnusual;
  int entries = number(at, 2);
  for (at += 2; entries-- && at + 12 <= tiff.size(); at += 12) {
    if (number(at, 2) != 0x0112) continue;
    bool one_short = number(at + 2, 2) == 3 && number(at + 4, 4) == 1;
    return one_short ? int(number(at + 8, 2)) : kUnusual;
  }
  return kUnknown;
}

int xmp_orientation(std::string_view xml) {
  for (std::string_view form : {"tiff:Orientation=\""sv, "tiff:Orientation>"sv}) {
    size_t at = xml.find(form);
    if (at != xml.npos && at + form.size() < xml.size()) return xml[at + form.size()] - '0';
  }
  return kUnknown;
}

int unevenness(const uint8_t* specifications, int components) {
  int most = 1, luma = specifications[1];
  for (int c = 1; c < components; ++c) {
    int chroma = specifications[3 * c + 1];
    int across = std::max((luma >> 4) * (chroma & 15), 1), down = std::max((luma & 15) * (chroma >> 4), 1);
    most = std::max({most, across / down, down / across});
  }
  return most;
}

// libjpeg's cropping and shrinking give other pixels than a whole decode where a component is sampled by 3.
bool has_usual_sampling(const uint8_t* specifications, int components) {
  for (int c = 0; c < components; ++c)
    if (int factors = specifications[3 * c + 1]; factors >> 4 == 3 || (factors & 15) == 3) return false;
  return true;
}

// Notes, for each component of a scan, the coefficients whose last bit it holds.
bool note_finished(const uint8_t* scan, ptrdiff_t length, const uint8_t* specifications, int components,
                   uint64_t* finished) {
  int count = scan[0];
  if (length != 4 + 2 * count) return false;
  int first = scan[1 + 2 * count], last = scan[2 + 2 * count], bits_left = scan[3 + 2 * count] & 15;
  if (first > last || last > 63) return false;
  for (int i = 0; i < count && !bits_left; ++i)
    for (int c = 0; c < components; ++c)
      if (specifications[3 * c] == scan[1 + 2 * i]) finished[c] |= UINT64_MAX >> (63 - last + first) << first;
  return true;
}

}  // namespace

const uint8_t* end_of_scan(const uint8_t* at, const uint8_t* end) {
  while (end - at >= 2 && (at = static_cast<const uint8_t*>(std::memchr(at, 0xFF, end - at - 1)))) {
    if (at[1] && at[1] != 0xFF && (at[1] & 0xF8) != 0xD0) return at;
    ++at;
  }
  return end;
}

bool read_jpeg_header(Bytes file, Header& header) {
  if (file.size < 4 || big_endian(file.data, 2) != 0xFFD8) return false;
  const uint8_t *at = file.data + 2, *end = file.data + file.size;
  int components = 0, scans = 0, exif = kUnknown, xmp = kUnknown;
  bool progressive = false, complete = false, has_exif = false;
  const uint8_t* specifications = nullptr;
  uint64_t finished[3] = {};
  while (true) {
    while (end - at >= 2 && at[0] == 0xFF && at[1] == 0xFF) ++at;
    if (end - at < 2 || at[0] != 0xFF) return false;
    int marker = at[1];
    if (marker == EOI) break;
    if (complete || end - at < 4) return false;
    ptrdiff_t length = ptrdiff_t(big_endian(at + 2, 2)) - 2;
    const uint8_t* body = at + 4;
    if (length < 0 || length > end - body) return false;
    at = body + length;

    if (marker >= SOF0 && marker <= SOF2) {
      if (components || length < 6 || body[0] != 8 || (body[5] != 1 && body[5] != 3)) return false;
      header.size = {int(big_endian(body + 1, 2)), int(big_endian(body + 3, 2))};
      components = body[5];
      specifications = body + 6;
      if (length != 6 + 3 * components || !has_usual_sampling(specifications, components)) return false;
      header.unevenness = unevenness(specifications, components);
      progressive = marker == SOF2;
    } else if (marker == SOS) {
      if (!components || length < 1 || ++scans > kMostScans) return false;
      if (progressive && !note_finished(body, length, specifications, components, finished)) return false;
      complete = !progressive && body[0] == components;
      at = end_of_scan(at, end);
    } else if (marker == APP1 && !scans) {
      std::string_view text(reinterpret_cast<const char*>(body), length);
      if (starts_with(text, "Exif\0\0"sv) && !has_exif) {
        has_exif = true;
        exif = exif_orientation(text.substr(6));
      } else if (starts_with(text, "http://ns.adobe.com/xap/1.0/\0"sv)) {
        xmp = xmp_orientation(text);
      }
    } else if (marker != DHT && marker != DQT && marker != DRI && marker != COM &&
               (marker < APP0 || marker > APP15)) {
      return false;
    }
  }
  // libjpeg guesses what scans leave out from the neighbouring blocks, of which a crop has fewer.
  if (progressive && std::count(finished, finished + components, UINT64_MAX) != components) return false;
  int orientation = exif == kUnknown ? xmp : exif;
  header.orientation = orientation >= 1 && orientation <= 8 ? orientation : 1;
  return scans && exif != kUnusual;
}

}  // namespace stoker
