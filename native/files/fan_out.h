// A loop that turns parallel once the file system makes it wait: for cold inodes, NFS, FUSE and the like.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <system_error>
#include <thread>
#include <vector>

namespace stoker {

// How often this thread has gone to sleep. That tells a wait from a long copy or a busy core.
inline long sleeps_so_far() {
#ifdef RUSAGE_THREAD
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
#else
  static thread_local long unknown = 0;
  return ++unknown;
#endif
}

// Calls `work(i)` for each i below `count`. It must not throw. No thread outlives the call.
template <class Work>
void fan_out(size_t count, const Work& work) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kSlow = std::chrono::microseconds(300);
  constexpr size_t kMostHelpers = 15;

  const long sleeps = count > 2 ? sleeps_so_far() : 0;
  size_t done = 0;
  for (auto before = Clock::now(); done < count;) {
    work(done++);
    const auto now = Clock::now();
    if (now - before > kSlow && count - done > 1 && sleeps_so_far() != sleeps) break;
    before = now;
  }
  if (done == count) return;

  std::atomic<size_t> next{done};
  const auto drain = [&] {
    for (size_t i; (i = next++) < count;) work(i);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(kMostHelpers);
  try {
    while (helpers.size() < kMostHelpers && next + 1 < count) helpers.emplace_back(drain);
  } catch (const std::system_error&) {
    // At the limit on threads, those that did start do the work.
  }
  drain();
  for (auto& helper : helpers) helper.join();
}

}  // namespace stoker
