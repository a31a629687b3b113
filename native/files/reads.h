// Many reads from a disk at once. Warm data is copied by the calling thread alone; cold data is fetched in parallel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace stoker {

// An outcome is 0, an errno, or this.
constexpr int kChanged = -1;

// Sets `offsets` (one more than `paths`) to where each file will lie. A file that cannot be read takes no room.
void measure_files(const std::vector<std::string>& paths, int64_t largest, int64_t* offsets, int* outcomes);

// Reads the files that `measure_files` found.
void read_files(const std::vector<std::string>& paths, const int64_t* offsets, uint8_t* out, int* outcomes);

// What a file was like when it was opened. An inode of 0 is unknown.
struct Stamp {
  int64_t size, modified_ns;
  uint64_t inode;
  int64_t changed_ns;
};

// Lays ranges of one file end to end in `out`, provided that it is still the file that `stamp` describes.
int read_ranges(const std::string& path, Stamp stamp, const int64_t* starts, const int64_t* lengths, size_t count,
                uint8_t* out);

}  // namespace stoker
