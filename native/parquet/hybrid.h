// Parquet's mix of run lengths and bit packing, which holds levels and dictionary indices.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "bytes.h"

namespace stoker::parquet {

// Walks `count` values of `width` bits. Calls `repeated(value, n)` or `packed(from, n)` for each run; `from`
// reaches to the end of the input, and holds at least the bits of `n` values.
template <typename Repeated, typename Packed>
void walk_runs(Bytes in, unsigned width, size_t count, Repeated repeated, Packed packed) {
  require(width <= 32);
  while (count) {
    const uint64_t head = in.varint();
    require(head >> 1 && head >> 32 == 0);
    const size_t run = std::min<uint64_t>(head & 1 ? (head >> 1) * 8 : head >> 1, count);
    if (head & 1) {
      const Bytes from = in;
      in.take((run * width + 7) / 8);
      packed(from, run);
    } else {
      repeated(in.number((width + 7) / 8), run);
    }
    count -= run;
  }
}

// One packed value, read so as never to pass the last byte that holds it.
inline uint32_t packed_value(const uint8_t* from, unsigned width, size_t index) {
  const size_t bit = index * width;
  uint64_t word = 0;
  std::memcpy(&word, from + bit / 8, (bit % 8 + width + 7) / 8);
  return (word >> bit % 8) & ((uint64_t{1} << width) - 1);
}

// Calls `visit(index)` for each zero among `count` packed values of one bit.
template <typename Visit>
void each_zero(Bytes from, size_t count, Visit visit) {
  for (size_t first = 0; first < count; first += 8) {
    unsigned zeros = ~from.at[first / 8] & ((1u << std::min<size_t>(count - first, 8)) - 1);
    for (; zeros; zeros &= zeros - 1) visit(first + __builtin_ctz(zeros));
  }
}

// Eight values take `Width` whole bytes, so with the width fixed every shift is a constant.
template <typename T, unsigned Width>
void look_up_packed(Bytes from, size_t count, const uint8_t* dictionary, size_t entries, T* __restrict out) {
  size_t done = 0;
  for (; done + 8 <= count && from.size() >= Width + 8; done += 8, from.at += Width) {
#pragma GCC unroll 8
    for (unsigned index = 0; index < 8; ++index) {
      const unsigned bit = index * Width;
      const size_t code = (load<uint64_t>(from.at + bit / 8) >> bit % 8) & ((uint64_t{1} << Width) - 1);
      require(code < entries);
      out[done + index] = load<T>(dictionary + code * sizeof(T));
    }
  }
  for (size_t index = 0; done < count; ++index, ++done) {
    const size_t code = packed_value(from.at, Width, index);
    require(code < entries);
    out[done] = load<T>(dictionary + code * sizeof(T));
  }
}

template <typename T, unsigned... Widths>
constexpr auto look_ups(std::integer_sequence<unsigned, Widths...>) {
  return std::array{&look_up_packed<T, Widths>...};
}

// Decodes `count` dictionary indices, and writes the values that they name.
template <typename T>
void look_up(Bytes in, size_t count, Bytes dictionary, T* out) {
  static constexpr auto by_width = look_ups<T>(std::make_integer_sequence<unsigned, 33>());
  const unsigned width = in.byte();
  const size_t entries = dictionary.size() / sizeof(T);
  walk_runs(
      in, width, count,
      [&](size_t code, size_t run) {
        require(code < entries);
        out = std::fill_n(out, run, load<T>(dictionary.at + code * sizeof(T)));
      },
      [&](Bytes from, size_t run) {
        by_width[width](from, run, dictionary.at, entries, out);
        out += run;
      });
}

}  // namespace stoker::parquet
