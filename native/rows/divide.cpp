#include "divide.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

#include "../without_gil.h"

namespace py = pybind11;

namespace {

using Numbers = py::array_t<int64_t, py::array::c_style>;

Numbers array_of(const std::vector<int64_t>& values) { return Numbers(values.size(), values.data()); }

// `__builtin_popcountll` is a library call on baseline x86-64.
int ones(uint64_t bits) {
  bits -= (bits >> 1) & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333);
  return int(((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56);
}

// Numbers the blocks in the order in which rows first fall into them. A binary search for random rows
// mispredicts at every turn, so a small table remembers the block that each stretch of rows was last found in.
class BlockFinder {
 public:
  struct Block {
    int64_t number, start, stop, lowest, highest;
  };
  std::vector<Block> found;

  BlockFinder(const int64_t* bounds, size_t blocks) : bounds_(bounds), seen_(blocks, -1), hints_(kHints, 0) {
    for (int64_t mean = (bounds[blocks] - bounds[0]) / int64_t(blocks); mean >= 64; mean >>= 1) ++shift_;
  }

  int64_t find(int64_t row) {
    int64_t& hint = hints_[uint64_t(row >> shift_) * 0x9E3779B97F4A7C15 >> (64 - kHintBits)];
    if (found.empty() || row < found[hint].start || row >= found[hint].stop) hint = search(row);
    Block& block = found[hint];
    block.lowest = std::min(block.lowest, row), block.highest = std::max(block.highest, row);
    return hint;
  }

 private:
  static constexpr int kHintBits = 14, kHints = 1 << kHintBits;

  int64_t search(int64_t row) {
    const int64_t* end = bounds_ + seen_.size();
    if (row < bounds_[0] || row >= *end) throw std::out_of_range("a row lies outside the blocks");
    const int64_t number = std::upper_bound(bounds_, end, row) - bounds_ - 1;
    if (seen_[number] < 0) {
      seen_[number] = int64_t(found.size());
      found.push_back({number, bounds_[number], bounds_[number + 1], row, row});
    }
    return seen_[number];
  }

  const int64_t* bounds_;
  std::vector<int64_t> seen_, hints_;
  int shift_ = 0;
};

// Ascending, distinct rows need no bitmap.
void divide_ascending(const int64_t* row, size_t count, const int64_t* bounds, size_t block_count, int64_t* piece,
                      int64_t* rank, int64_t* distinct, std::vector<int64_t>& blocks, std::vector<int64_t>& ends) {
  if (row[0] < bounds[0] || row[count - 1] >= bounds[block_count])
    throw std::out_of_range("a row lies outside the blocks");
  for (size_t first = 0; first < count; first = ends.back()) {
    const int64_t* stop = std::upper_bound(bounds, bounds + block_count, row[first]);
    const int64_t start = stop[-1], index = int64_t(blocks.size());
    const size_t last = std::lower_bound(row + first, row + count, *stop) - row;
    for (size_t i = first; i < last; ++i) piece[i] = index, rank[i] = i - first, distinct[i] = row[i] - start;
    blocks.push_back(stop - bounds - 1);
    ends.push_back(last);
  }
}

// Marks the rows in a bitmap, a stretch of whole words for each block. False if that would be mostly empty.
bool divide_scattered(const int64_t* row, size_t count, const int64_t* bounds, size_t block_count, int64_t* piece,
                      int64_t* rank, int64_t* distinct, std::vector<int64_t>& blocks, std::vector<int64_t>& ends) {
  BlockFinder finder(bounds, block_count);
  for (size_t i = 0; i < count; ++i) piece[i] = finder.find(row[i]);
  const auto& found = finder.found;
  std::vector<size_t> order(found.size());
  for (size_t at = 0; at < order.size(); ++at) order[at] = at;
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return found[a].number < found[b].number; });

  struct Place {
    int64_t index, bit_of_row_zero;
  };
  std::vector<Place> places(found.size());
  std::vector<int64_t> first_words{0};
  for (size_t at : order) {
    places[at] = {int64_t(first_words.size()) - 1, 64 * first_words.back() - found[at].lowest};
    first_words.push_back(first_words.back() + (found[at].highest - found[at].lowest) / 64 + 1);
  }
  if (size_t(first_words.back()) > count + found.size()) return false;

  struct Word {
    uint64_t bits = 0;
    int64_t before = 0;  // how many of the block's rows are in earlier words
  };
  std::vector<Word> words(first_words.back());
  for (size_t i = 0; i < count; ++i) {
    const Place& place = places[piece[i]];
    const int64_t bit = row[i] + place.bit_of_row_zero;
    piece[i] = place.index, rank[i] = bit;
    words[bit >> 6].bits |= uint64_t(1) << (bit & 63);
  }
  int64_t total = 0;
  for (size_t index = 0; index < order.size(); ++index) {
    const int64_t shift = places[order[index]].bit_of_row_zero + found[order[index]].start;
    for (int64_t word = first_words[index]; word < first_words[index + 1]; ++word) {
      words[word].before = total - ends.back();
      for (uint64_t bits = words[word].bits; bits; bits &= bits - 1)
        distinct[total++] = 64 * word + __builtin_ctzll(bits) - shift;
    }
    blocks.push_back(found[order[index]].number);
    ends.push_back(total);
  }
  for (size_t i = 0; i < count; ++i) {
    const Word& word = words[rank[i] >> 6];
    rank[i] = word.before + ones(word.bits & ((uint64_t(1) << (rank[i] & 63)) - 1));
  }
  return true;
}

py::object divide(const Numbers& rows, const Numbers& bounds, Numbers piece, Numbers rank, Numbers distinct) {
  const size_t count = rows.size();
  if (!count || bounds.size() < 2 || piece.size() != rows.size() || rank.size() != rows.size() ||
      distinct.size() != rows.size())
    throw std::invalid_argument("it needs rows, blocks, and arrays to fill as long as the rows");
  const int64_t *row = rows.data(), *bound = bounds.data();
  int64_t *pieces = piece.mutable_data(), *ranks = rank.mutable_data(), *kept = distinct.mutable_data();
  const size_t block_count = bounds.size() - 1;
  std::vector<int64_t> blocks, ends{0};
  bool ascending, done = true;
  {
    stoker::WithoutGil unlocked;
    ascending = std::adjacent_find(row, row + count, std::greater_equal<>()) == row + count;
    if (ascending) divide_ascending(row, count, bound, block_count, pieces, ranks, kept, blocks, ends);
    else done = divide_scattered(row, count, bound, block_count, pieces, ranks, kept, blocks, ends);
  }
  if (!done) return py::none();
  return py::make_tuple(array_of(blocks), array_of(ends), ascending);
}

Numbers take_turns(const Numbers& piece, Numbers slot, size_t pieces, Numbers picks) {
  if (slot.size() != piece.size() || picks.size() != piece.size())
    throw std::invalid_argument("each row needs a piece, a slot and a pick");
  const size_t count = piece.size();
  const int64_t* of = piece.data();
  int64_t *slots = slot.mutable_data(), *picked = picks.mutable_data();
  std::vector<int64_t> ends(pieces + 1), used(pieces);
  {
    stoker::WithoutGil unlocked;
    for (size_t i = 0; i < count; ++i) {
      if (uint64_t(of[i]) >= pieces) throw std::out_of_range("a row lies outside the pieces");
      ++ends[of[i] + 1];
    }
    for (size_t at = 0; at < pieces; ++at) ends[at + 1] += ends[at];
    for (size_t i = 0; i < count; ++i) {
      const int64_t turn = used[of[i]]++;
      picked[ends[of[i]] + turn] = slots[i];
      slots[i] = turn;
    }
  }
  return array_of(ends);
}

}  // namespace

void define_division(py::module_& module) {
  module.def("divide", &divide);
  module.def("take_turns", &take_turns);
}
