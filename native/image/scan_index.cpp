#include "scan_index.h"

#include <algorithm>
#include <cstring>

namespace stoker {
namespace {

// What the containers and the allocator spend on a file, besides its marks.
constexpr size_t kFileBytes = 128;

// Folds the two halves of a product, so that every bit of the result depends on both factors.
uint64_t mixed(uint64_t a, uint64_t b) {
  unsigned __int128 product = static_cast<unsigned __int128>(a ^ 0x9E3779B97F4A7C15) * (b ^ 0xC2B2AE3D27D4EB4F);
  return uint64_t(product) ^ uint64_t(product >> 64);
}

// Every byte counts. Four independent sums keep the multiplier busy, and make it far faster than std::hash.
uint64_t key_of(Bytes file) {
  uint64_t sums[4] = {1, 2, 3, 4}, key = file.size;
  auto add = [&](const uint8_t* bytes) {
    for (uint64_t& sum : sums) {
      uint64_t words[2];
      std::memcpy(words, bytes, sizeof words);
      sum = mixed(words[0], words[1] ^ sum);
      bytes += sizeof words;
    }
  };
  uint8_t tail[64] = {};
  size_t whole = file.size / sizeof tail * sizeof tail;
  for (size_t at = 0; at < whole; at += sizeof tail) add(file.data + at);
  std::memcpy(tail, file.data + whole, file.size - whole);
  add(tail);
  for (uint64_t sum : sums) key = mixed(key, sum);
  return key;
}

uint64_t sample_of(Bytes file) {
  size_t size = std::min<size_t>(file.size, 32);
  return key_of({file.data + file.size - size, size}) + file.size;
}

}  // namespace

// Nothing is evicted. Every file comes once in an epoch, so one is as worth keeping as another.
std::optional<uint64_t> ScanIndex::find(Bytes file, size_t most, std::vector<Mark>& marks) {
  uint64_t sample = sample_of(file);
  size_t size = most * sizeof(Mark) + kFileBytes;
  std::unique_lock lock(mutex_, std::defer_lock);
  if (total_bytes_ + size > limit_) {
    if (!lock.try_lock() || !samples_.count(sample)) return {};
    lock.unlock();
  }
  uint64_t key = key_of(file);
  if (!lock.try_lock()) return {};
  auto found = files_.find(key);
  if (found == files_.end()) {
    if (total_bytes_ + size > limit_) return {};
    found = files_.try_emplace(key).first;
    found->second.reserve(most);
    samples_.insert(sample);
    bytes_ += size;
    total_bytes_ += size;
  }
  marks.assign(found->second.begin(), found->second.end());
  return key;
}

void ScanIndex::extend(uint64_t key, const std::vector<Mark>& marks) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  std::vector<Mark>& kept = files_.at(key);
  if (marks.size() > kept.size()) kept.assign(marks.begin(), marks.end());
}

}  // namespace stoker
