#include "crc32c.h"

#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define STOKER_SSE42
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace stoker {
namespace {

// steps[k][b] is the remainder of byte b followed by k zero bytes.
struct Tables {
  uint32_t steps[8][256] = {};

  constexpr Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int k = 0; k < 8; ++k) {
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
        steps[k][byte] = crc;
      }
    }
  }
};
constexpr Tables kTables;

uint32_t by_tables(uint32_t crc, const uint8_t* data, size_t size) {
  for (; size >= 8; data += 8, size -= 8) {
    uint32_t next = 0;
    for (int i = 0; i < 8; ++i) next ^= kTables.steps[7 - i][data[i] ^ (i < 4 ? (crc >> 8 * i) & 0xFF : 0)];
    crc = next;
  }
  for (; size; --size) crc = (crc >> 8) ^ kTables.steps[0][(crc ^ *data++) & 0xFF];
  return crc;
}

#if defined(STOKER_SSE42)
__attribute__((target("sse4.2")))
#endif
uint32_t by_instruction(uint32_t crc, const uint8_t* data, size_t size) {
#if defined(STOKER_SSE42) || defined(__ARM_FEATURE_CRC32)
  for (; size >= 8; data += 8, size -= 8) {
    uint64_t word;
    std::memcpy(&word, data, 8);
#if defined(STOKER_SSE42)
    crc = static_cast<uint32_t>(_mm_crc32_u64(crc, word));
#else
    crc = __crc32cd(crc, word);
#endif
  }
#endif
  return by_tables(crc, data, size);
}

}  // namespace

uint32_t crc32c(const uint8_t* data, size_t size, bool portable) {
#if defined(STOKER_SSE42)
  portable = portable || !__builtin_cpu_supports("sse4.2");
#endif
  return ~(portable ? by_tables(~0u, data, size) : by_instruction(~0u, data, size));
}

}  // namespace stoker
