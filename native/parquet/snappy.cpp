#include "snappy.h"

#include <algorithm>

namespace stoker::parquet {

void unsnap(Bytes in, uint8_t* const out, size_t size) {
  require(in.varint() == size);
  size_t done = 0;
  while (in.at < in.end) {
    const unsigned tag = *in.at++;
    size_t length = (tag >> 2) + 1;
    if ((tag & 3) == 0) {
      if (length <= 16 && in.size() >= 16) {
        // A copy of a fixed size is one instruction. The next element overwrites the excess.
        require(length <= size - done);
        std::memcpy(out + done, in.at, 16);
        in.at += length;
      } else {
        if (length > 60) length = size_t{in.number(length - 60)} + 1;
        require(length <= size - done);
        std::memcpy(out + done, in.take(length).at, length);
      }
    } else {
      const unsigned kind = tag & 3, width = kind + (kind == 3);
      size_t distance;
      if (in.size() >= 4) {
        distance = load<uint32_t>(in.at) & (0xFFFFFFFFu >> (32 - 8 * width));
        in.at += width;
      } else {
        distance = in.number(width);
      }
      // Without a branch, since the two short kinds of copy alternate at random in numbers.
      const size_t is_short = 0 - size_t{kind == 1};
      distance |= (tag >> 5 << 8) & is_short;
      length ^= (length ^ ((tag >> 2 & 7) + 4)) & is_short;
      require(distance - 1 < done && length <= size - done);
      uint8_t* const to = out + done;
      const uint8_t* const from = to - distance;
      if (distance >= 8 || distance >= length) {
        size_t index = 0;
        do std::memmove(to + index, from + index, 8);
        while ((index += 8) < length);
      } else {
        for (size_t index = 0; index < length; ++index) to[index] = from[index];
      }
    }
    done += length;
  }
  require(done == size);
}

std::vector<uint8_t> unsnap_start(Bytes in, size_t size) {
  require(in.varint() >= size);
  std::vector<uint8_t> out;
  while (out.size() < size) {
    const unsigned tag = in.byte(), kind = tag & 3;
    size_t length = (tag >> 2) + 1;
    if (kind == 0) {
      if (length > 60) length = size_t{in.number(length - 60)} + 1;
      const Bytes literal = in.take(std::min(length, size - out.size()));
      out.insert(out.end(), literal.at, literal.end);
      continue;
    }
    size_t distance = in.number(kind + (kind == 3));
    if (kind == 1) distance |= tag >> 5 << 8, length = (tag >> 2 & 7) + 4;
    require(distance - 1 < out.size());
    for (; length && out.size() < size; --length) out.push_back(uint8_t{out[out.size() - distance]});
  }
  return out;
}

}  // namespace stoker::parquet
