// As much of Thrift's compact protocol as it takes to walk Parquet's footers and page headers.
#pragma once

#include "bytes.h"

namespace stoker::parquet::thrift {

enum Type { kTrue = 1, kFalse, kByte, kI16, kI32, kI64, kDouble, kBinary, kList, kSet, kMap, kStruct, kUuid };

inline int64_t integer(Bytes& in) {
  const uint64_t zigzag = in.varint();
  return static_cast<int64_t>((zigzag >> 1) ^ (0 - (zigzag & 1)));
}

struct List {
  uint64_t count;
  int type;
};

inline List list(Bytes& in) {
  const uint8_t head = in.byte();
  return {head >> 4 == 15 ? in.varint() : head >> 4, head & 15};
}

inline void skip(Bytes& in, int type, int depth);

// Calls `visit(id, type)` for each field of a struct. It returns whether it has consumed the value.
template <typename Visit>
void fields(Bytes& in, Visit visit, int depth = 0) {
  int16_t id = 0;
  while (const uint8_t head = in.byte()) {
    id = static_cast<int16_t>(head >> 4 ? id + (head >> 4) : integer(in));
    // A boolean field has its value in its type.
    if (const int type = head & 15; !visit(id, type) && type != kTrue && type != kFalse) skip(in, type, depth + 1);
  }
}

inline void skip(Bytes& in, int type, int depth) {
  require(depth < 64);
  switch (type) {
    case kTrue:
    case kFalse:
    case kByte: in.take(1); break;
    case kI16:
    case kI32:
    case kI64: in.varint(); break;
    case kDouble: in.take(8); break;
    case kUuid: in.take(16); break;
    case kBinary: in.take(in.varint()); break;
    case kList:
    case kSet:
      for (List items = list(in); items.count; --items.count) skip(in, items.type, depth + 1);
      break;
    case kMap:
      if (uint64_t count = in.varint()) {
        for (const uint8_t types = in.byte(); count; --count) {
          skip(in, types >> 4, depth + 1);
          skip(in, types & 15, depth + 1);
        }
      }
      break;
    case kStruct: fields(in, [](int, int) { return false; }, depth); break;
    default: require(false);
  }
}

}  // namespace stoker::parquet::thrift
