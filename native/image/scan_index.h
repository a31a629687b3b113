// Remembers places inside JPEG files, so that from the second epoch on a crop's decoding can jump to it.
//
// Huffman codes can only be read from their beginning, and for a random crop about 40% of those that are read
// belong to blocks above and beside it. A mark serves as a restart marker would, had the file one.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "pixels.h"

namespace stoker {

// All that a decoder needs to go on from the start of an MCU.
struct Mark {
  static constexpr int kPositionBits = 28, kPredictionBits = 12;

  uint64_t position : kPositionBits;  // in bits, not counting stuffed bytes
  int64_t first : kPredictionBits, second : kPredictionBits, third : kPredictionBits;  // each component's DC
};

// Files are known by their content, so one that has changed is a new file. Any thread may use the index.
class ScanIndex {
 public:
  ~ScanIndex() { total_bytes_ -= bytes_; }

  // New files are taken in while all indexes of the process together hold less than this.
  void set_limit(size_t bytes) { limit_ = bytes; }
  size_t bytes() const { return bytes_; }

  // Returns the file's key, and copies its marks into `marks`. `most` is the number that the whole file would
  // have. There is no key where the file is new and there is no room for it.
  std::optional<uint64_t> find(Bytes file, size_t most, std::vector<Mark>& marks);
  void extend(uint64_t key, const std::vector<Mark>& marks);

 private:
  static inline std::atomic<size_t> total_bytes_{0};
  std::atomic<size_t> limit_{0}, bytes_{0};
  // Nobody waits for it: a forked process may have inherited it locked, and marks only save time.
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::vector<Mark>> files_;
  // A few bytes of each file. Once the index is full, they spare the other files the time of hashing.
  std::unordered_set<uint64_t> samples_;
};

}  // namespace stoker
