// Reading bytes that may be damaged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace stoker::parquet {

// The bytes are damaged, or use a feature that is left to pyarrow.
struct Unreadable : std::invalid_argument {
  Unreadable() : std::invalid_argument("its metadata is not valid Thrift") {}
};

[[noreturn, gnu::cold, gnu::noinline]] inline void give_up() { throw Unreadable(); }

[[gnu::always_inline]] inline void require(bool condition) {
  if (!condition) give_up();
}

template <typename T>
T load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// What is left of a range. Nothing past its end can be taken.
struct Bytes {
  const uint8_t* at;
  const uint8_t* end;

  size_t size() const { return end - at; }

  Bytes take(uint64_t count) {
    require(count <= size());
    at += count;
    return {at - count, at};
  }

  uint8_t byte() { return *take(1).at; }

  // A little-endian number of up to four bytes.
  uint32_t number(unsigned width) {
    uint32_t value = 0;
    for (unsigned index = 0; index < width; ++index) value |= uint32_t{byte()} << 8 * index;
    return value;
  }

  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      require(shift < 64);
      const uint8_t next = byte();
      value |= uint64_t{next & 127u} << shift;
      if (next < 128) return value;
    }
  }
};

}  // namespace stoker::parquet
