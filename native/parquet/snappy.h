#pragma once

#include <vector>

#include "bytes.h"

namespace stoker::parquet {

// How far past its end `unsnap` may write.
constexpr size_t kSnappySlack = 16;

// Decompresses a raw Snappy block of exactly `size` bytes.
void unsnap(Bytes in, uint8_t* out, size_t size);

// Returns the first `size` bytes of a raw Snappy block, of which `in` may be only the start.
std::vector<uint8_t> unsnap_start(Bytes in, size_t size);

}  // namespace stoker::parquet
