#include "reads.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "fan_out.h"

namespace stoker {
namespace {

// The data is not in memory yet, and the disk has been asked for it.
constexpr int kComing = -2;
// Copying a gap this small costs less than another system call.
constexpr int64_t kLargestGap = 2048;
// POSIX systems take at least 1,024 pieces in one call, and macOS at most 2 GiB.
constexpr size_t kMostPieces = 512;
constexpr int64_t kLargestCall = int64_t{1} << 30;

class Descriptor {
 public:
  // O_NONBLOCK means nothing to a regular file, and keeps a FIFO that has taken its place from hanging.
  explicit Descriptor(const std::string& path) {
    do number_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    while (number_ < 0 && errno == EINTR);
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  operator int() const { return number_; }

 private:
  int number_;
};

// Fills the pieces, waiting for the disk if need be.
int fill(int file, const iovec* pieces, size_t count, int64_t start) {
  for (const iovec* piece = pieces; piece < pieces + count; ++piece) {
    auto* out = static_cast<uint8_t*>(piece->iov_base);
    for (auto left = static_cast<int64_t>(piece->iov_len); left > 0;) {
      const ssize_t got = pread(file, out, std::min(left, kLargestCall), start);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return got < 0 ? errno : kChanged;
      out += got, start += got, left -= got;
    }
  }
  return 0;
}

// Fills the pieces from memory, or else starts the disk on them and returns kComing.
int try_fill(int file, const iovec* pieces, size_t count, int64_t start, [[maybe_unused]] int64_t length) {
#ifdef RWF_NOWAIT
  const ssize_t got = preadv2(file, pieces, static_cast<int>(count), start, RWF_NOWAIT);
  if (got == length) return 0;
  if (got >= 0 || errno == EAGAIN) {
    posix_fadvise(file, start, length, POSIX_FADV_WILLNEED);
    return kComing;
  }
#endif
  return fill(file, pieces, count, start);
}

// Runs `read(i, wait)` over everything without waiting, and then again over what is still coming.
template <class Read>
void in_two_passes(size_t count, int* outcomes, const Read& read) {
  fan_out(count, [&](size_t i) {
    if (outcomes[i] == 0) outcomes[i] = read(i, false);
  });
  for (size_t i = 0; i < count; ++i) {
    if (outcomes[i] == kComing) outcomes[i] = read(i, true);
  }
}

int64_t nanoseconds(const timespec& time) { return int64_t{time.tv_sec} * 1000000000 + time.tv_nsec; }

// The rule is explained in stoker.storage.plain_reads.
bool matches(const struct stat& status, Stamp stamp) {
#ifdef __APPLE__
  const timespec &modified = status.st_mtimespec, &changed = status.st_ctimespec;
#else
  const timespec &modified = status.st_mtim, &changed = status.st_ctim;
#endif
  const bool replaced = stamp.inode && status.st_ino != stamp.inode && nanoseconds(changed) != stamp.changed_ns;
  return status.st_size == stamp.size && nanoseconds(modified) == stamp.modified_ns && !replaced;
}

// Neighbouring ranges that one system call reads.
struct Run {
  int64_t start, end;
  size_t first_piece, pieces;
};

}  // namespace

void measure_files(const std::vector<std::string>& paths, int64_t largest, int64_t* offsets, int* outcomes) {
  fan_out(paths.size(), [&](size_t i) {
    struct stat status;
    if (stat(paths[i].c_str(), &status) != 0) {
      outcomes[i] = errno;
    } else if (!S_ISREG(status.st_mode)) {
      outcomes[i] = S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
    } else {
      outcomes[i] = status.st_size > largest ? EFBIG : 0;
    }
    offsets[i + 1] = outcomes[i] == 0 ? status.st_size : 0;
  });
  offsets[0] = 0;
  for (size_t i = 0; i < paths.size(); ++i) offsets[i + 1] += offsets[i];
}

void read_files(const std::vector<std::string>& paths, const int64_t* offsets, uint8_t* out, int* outcomes) {
  // A file is opened again for the second pass: many calls that each held all of theirs would run out of descriptors.
  in_two_passes(paths.size(), outcomes, [&](size_t i, bool wait) {
    const Descriptor file(paths[i]);
    if (file < 0) return errno;
    const int64_t size = offsets[i + 1] - offsets[i];
    const iovec whole{out + offsets[i], static_cast<size_t>(size)};
    const int outcome = wait ? fill(file, &whole, 1, 0) : try_fill(file, &whole, 1, 0, size);
    return outcome == 0 && lseek(file, 0, SEEK_END) > size ? kChanged : outcome;
  });
}

int read_ranges(const std::string& path, Stamp stamp, const int64_t* starts, const int64_t* lengths, size_t count,
                uint8_t* out) {
  uint8_t discarded[kLargestGap];
  std::vector<iovec> pieces;
  std::vector<Run> runs;
  for (size_t i = 0; i < count; out += lengths[i++]) {
    if (lengths[i] == 0) continue;
    const int64_t gap = runs.empty() ? -1 : starts[i] - runs.back().end;
    const iovec piece{out, static_cast<size_t>(lengths[i])};
    if (gap == 0) {
      pieces.back().iov_len += piece.iov_len;
    } else if (gap > 0 && gap <= kLargestGap && runs.back().pieces < kMostPieces) {
      pieces.insert(pieces.end(), {{discarded, static_cast<size_t>(gap)}, piece});
      runs.back().pieces += 2;
    } else {
      runs.push_back({starts[i], 0, pieces.size(), 1});
      pieces.push_back(piece);
    }
    runs.back().end = starts[i] + lengths[i];
  }

  const Descriptor file(path);
  if (file < 0) return errno;
  std::vector<int> outcomes(runs.size());
  in_two_passes(runs.size(), outcomes.data(), [&](size_t i, bool wait) {
    const Run& run = runs[i];
    const iovec* first = &pieces[run.first_piece];
    return wait || pieces.size() == 1 ? fill(file, first, run.pieces, run.start)
                                      : try_fill(file, first, run.pieces, run.start, run.end - run.start);
  });
  // Checked last, so that a change during the reads is seen too.
  struct stat status;
  if (fstat(file, &status) != 0) return errno;
  if (!matches(status, stamp)) return kChanged;
  for (const int outcome : outcomes) {
    if (outcome != 0) return outcome;
  }
  return 0;
}

}  // namespace stoker
