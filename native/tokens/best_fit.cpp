#include "best_fit.h"

#include <numeric>
#include <vector>

namespace stoker {
namespace {

constexpr int64_t kNone = -1;

// A set of numbers as bits, under a level that has a bit for each of their words, and so on up.
class BitTree {
 public:
  explicit BitTree(size_t size) {
    do levels_.emplace_back(size = size / 64 + 1);
    while (size > 1);
  }

  void insert(size_t number) {
    for (auto& words : levels_) {
      words[number / 64] |= uint64_t{1} << number % 64;
      number /= 64;
    }
  }

  void erase(size_t number) {
    for (auto& words : levels_) {
      if (words[number / 64] &= ~(uint64_t{1} << number % 64)) return;
      number /= 64;
    }
  }

  int64_t first_from(size_t number, size_t level = 0) const {
    if (level == levels_.size()) return kNone;
    const auto& words = levels_[level];
    if (const uint64_t rest = words[number / 64] >> number % 64) return number + __builtin_ctzll(rest);
    const int64_t word = first_from(number / 64 + 1, level + 1);
    return word == kNone ? kNone : word * 64 + __builtin_ctzll(words[word]);
  }

 private:
  std::vector<std::vector<uint64_t>> levels_;
};

std::vector<size_t> largest_first(const int64_t* sizes, size_t count, int64_t length) {
  std::vector<size_t> places(length + 1), order(count);
  for (size_t i = 0; i < count; ++i) ++places[length - sizes[i] + 1];
  std::partial_sum(places.begin(), places.end(), places.begin());
  for (size_t i = 0; i < count; ++i) order[places[length - sizes[i]]++] = i;
  return order;
}

}  // namespace

void best_fit(const int64_t* sizes, size_t count, int64_t length, int64_t* rows) {
  // The rows with the same room left form a stack: `top` is by room, and `below` by row.
  std::vector<int64_t> top(length + 1, kNone), below;
  BitTree rooms(length + 1);
  for (const size_t piece : largest_first(sizes, count, length)) {
    int64_t room = rooms.first_from(sizes[piece]), row;
    if (room == kNone) {
      room = length, row = static_cast<int64_t>(below.size());
      below.push_back(kNone);
    } else {
      row = top[room];
      if ((top[room] = below[row]) == kNone) rooms.erase(room);
    }
    rows[piece] = row;
    if ((room -= sizes[piece]) > 0) {
      below[row] = top[room];
      top[room] = row;
      rooms.insert(room);
    }
  }

  std::vector<int64_t> numbers(below.size(), kNone);
  int64_t next = 0;
  for (int64_t* row = rows; row < rows + count; ++row) {
    if (numbers[*row] == kNone) numbers[*row] = next++;
    *row = numbers[*row];
  }
}

}  // namespace stoker
