#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

// CRC-32C (Castagnoli), by the processor's own instruction where it has one and `portable` is not asked for.
uint32_t crc32c(const uint8_t* data, size_t size, bool portable);

}  // namespace stoker
