// Copies chosen rows out of the pieces of a window, every column in one call and without the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "../without_gil.h"
#include "divide.h"

namespace py = pybind11;

namespace {

using Numbers = py::array_t<int64_t, py::array::c_style>;

// One column of one piece. It has offsets if its rows differ in size.
struct Piece {
  const char* data = nullptr;
  const int64_t* offsets = nullptr;
};

struct Column {
  std::vector<Piece> pieces;
  size_t width = 0;  // the bytes of a row, or of an item where there are offsets
  bool varies = false;
  // Where there are offsets: the items of each row, if all have the same number, and else -1.
  int64_t even_items = -1;
};

size_t row_width(const py::array& array) {
  if (!(array.flags() & py::array::c_style) || array.ndim() < 1)
    throw std::invalid_argument("an array must be contiguous and have rows");
  size_t width = array.itemsize();
  for (py::ssize_t axis = 1; axis < array.ndim(); ++axis) width *= array.shape(axis);
  return width;
}

// The rows to copy: row i is at `slot[i]` of piece `piece[i]`.
struct Choice {
  const int64_t* piece;
  const int64_t* slot;
  size_t count;
};

constexpr size_t kCacheLine = 64;

// What all columns need to know of the chosen rows.
struct Survey {
  // The index at which each stretch of neighbouring rows starts, and the count of rows.
  std::vector<size_t> runs;
  // The first and last slot that is chosen of each piece that has any.
  struct Reach {
    size_t piece;
    int64_t first, last;
  };
  std::vector<Reach> reaches;
  // Whether most rows within those reaches are chosen.
  bool is_dense;

  Survey(Choice rows, size_t pieces) {
    std::vector<Reach> all(pieces, {0, INT64_MAX, -1});
    for (size_t i = 0; i < rows.count; ++i) {
      if (!i || rows.piece[i] != rows.piece[i - 1] || rows.slot[i] != rows.slot[i - 1] + 1) runs.push_back(i);
      Reach& reach = all[rows.piece[i]];
      reach = {size_t(rows.piece[i]), std::min(reach.first, rows.slot[i]), std::max(reach.last, rows.slot[i])};
    }
    runs.push_back(rows.count);
    size_t covered = 0;
    for (const Reach& reach : all)
      if (reach.last >= 0) reaches.push_back(reach), covered += reach.last - reach.first + 1;
    is_dense = covered <= 2 * rows.count;
  }
};

// Asks for the memory that a column will be copied from, a line at a time, while the one before is copied.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Column& column, const Survey& survey)
      : column_(&column), reach_(survey.reaches.data()), end_(reach_ + survey.reaches.size()) {}

  void next_line() {
    if (at_ >= stop_) {
      if (reach_ == end_) return;
      const uintptr_t data = uintptr_t(column_->pieces[reach_->piece].data);
      at_ = data + reach_->first * column_->width, stop_ = data + (reach_->last + 1) * column_->width;
      ++reach_;
    }
    __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
    at_ += kCacheLine;
  }

 private:
  const Column* column_ = nullptr;
  const Survey::Reach *reach_ = nullptr, *end_ = nullptr;
  uintptr_t at_ = 0, stop_ = 0;
};

// Writes 16 aligned bytes past the cache, which spares reading what they overwrite.
inline void stream(char* to, const char* from) {
#ifdef __SSE2__
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
  std::memcpy(to, from, 16);
#endif
}

// Other threads see what was streamed only after this.
inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// A result of this size, over all columns, would not stay in the cache until it is used.
constexpr size_t kLeastStreamed = 4 << 20;

template <typename T, typename Row>
void each_narrow(size_t count, char* out, bool streams, Prefetcher ahead, Row row) {
  constexpr size_t kInLine = kCacheLine / sizeof(T), kInStore = 16 / sizeof(T);
  size_t i = 0;
  for (; streams && i + kInLine <= count; i += kInLine) {
    ahead.next_line(), ahead.next_line();
    for (size_t first = i; first < i + kInLine; first += kInStore) {
      T values[kInStore];
      for (size_t at = 0; at < kInStore; ++at) std::memcpy(&values[at], row(first + at), sizeof(T));
      stream(out + first * sizeof(T), reinterpret_cast<const char*>(values));
    }
  }
  for (; i < count; ++i) std::memcpy(out + i * sizeof(T), row(i), sizeof(T));
}

template <typename T>
void copy_narrow(const std::vector<Piece>& pieces, Choice rows, char* out, bool streams, Prefetcher ahead) {
  const Piece* from = pieces.data();
  if (pieces.size() == 1) {
    const char* data = from->data;
    return each_narrow<T>(rows.count, out, streams, ahead, [=](size_t i) { return data + rows.slot[i] * sizeof(T); });
  }
  each_narrow<T>(rows.count, out, streams, ahead,
                 [=](size_t i) { return from[rows.piece[i]].data + rows.slot[i] * sizeof(T); });
}

// Random reads from memory wait for it one after another, unless about this many bytes are announced.
constexpr size_t kBytesAhead = 4096, kMostAnnounced = 512;

template <typename Row, typename Copy>
void each_wide(size_t count, size_t width, char* out, Row row, Copy copy) {
  const size_t announced = std::min(width, kMostAnnounced), ahead = kBytesAhead / std::max(announced, 2 * kCacheLine);
  for (size_t i = 0; i < count; ++i) {
    if (i + ahead < count) {
      const char* next = row(i + ahead);
      for (size_t byte = 0; byte < announced; byte += kCacheLine) __builtin_prefetch(next + byte);
    }
    copy(out + i * width, row(i));
  }
}

// Copies rows of one size. A column with offsets must have `even_items`.
void copy_wide(const Column& column, Choice rows, char* out, bool streams) {
  const size_t width = column.width * (column.varies ? column.even_items : 1);
  const Piece* from = column.pieces.data();
  const auto row = [=](size_t i) { return from[rows.piece[i]].data + rows.slot[i] * width; };
  if (!streams || width % 16)
    return each_wide(rows.count, width, out, row, [=](char* to, const char* own) { std::memcpy(to, own, width); });
  each_wide(rows.count, width, out, row, [=](char* to, const char* own) {
    for (size_t byte = 0; byte < width; byte += 16) stream(to + byte, own + byte);
  });
}

void copy_runs(const Column& column, Choice rows, const std::vector<size_t>& runs, char* out) {
  for (size_t run = 0; run + 1 < runs.size(); ++run) {
    const Piece& piece = column.pieces[rows.piece[runs[run]]];
    int64_t start = rows.slot[runs[run]], stop = start + int64_t(runs[run + 1] - runs[run]);
    if (column.varies) start = piece.offsets[start], stop = piece.offsets[stop];
    const size_t bytes = size_t(stop - start) * column.width;
    if (bytes) std::memcpy(out, piece.data + start * column.width, bytes);
    out += bytes;
  }
}

void copy_column(const Column& column, Choice rows, const Survey& survey, char* out, bool streams, Prefetcher ahead) {
  if (!column.width || !column.even_items) return;
  if ((column.varies && column.even_items < 0) || survey.runs.size() <= rows.count / 8 + 2)
    return copy_runs(column, rows, survey.runs, out);
  streams = streams && uintptr_t(out) % 16 == 0;
  switch (column.varies ? 0 : column.width) {
    case 1: return copy_narrow<uint8_t>(column.pieces, rows, out, false, ahead);
    case 2: return copy_narrow<uint16_t>(column.pieces, rows, out, streams, ahead);
    case 4: return copy_narrow<uint32_t>(column.pieces, rows, out, streams, ahead);
    case 8: return copy_narrow<uint64_t>(column.pieces, rows, out, streams, ahead);
    case 16: return copy_narrow<std::array<char, 16>>(column.pieces, rows, out, streams, ahead);
    default: return copy_wide(column, rows, out, streams);
  }
}

// Returns the items of each row, if the offsets start at 0 and all rows have the same number, and else -1.
int64_t even_items(const int64_t* offsets, int64_t rows) {
  const int64_t items = rows ? offsets[1] : -1;
  bool is_even = !offsets[0];
  for (int64_t row = 0; row < rows && is_even; ++row) is_even = offsets[row + 1] - offsets[row] == items;
  return is_even ? items : -1;
}

class Gatherer {
 public:
  explicit Gatherer(std::vector<int64_t> sizes) : sizes_(std::move(sizes)) {}

  void add(const std::vector<py::array>& values, const std::vector<Numbers>& offsets) {
    Column column;
    column.varies = !offsets.empty();
    if (values.size() != sizes_.size() || (column.varies && offsets.size() != sizes_.size()))
      throw std::invalid_argument("a column needs one array for each piece");
    for (size_t at = 0; at < values.size(); ++at) {
      if (at && row_width(values[at]) != column.width) throw std::invalid_argument("pieces differ in width");
      column.width = row_width(values[at]);
      Piece piece{static_cast<const char*>(values[at].data())};
      if (column.varies) {
        piece.offsets = offsets[at].data();
        const int64_t* end = piece.offsets + offsets[at].size();
        if (offsets[at].size() != sizes_[at] + 1 || piece.offsets[0] < 0 || end[-1] > values[at].shape(0) ||
            !std::is_sorted(piece.offsets, end))
          throw std::invalid_argument("a column's offsets are damaged");
        const int64_t items = even_items(piece.offsets, sizes_[at]);
        column.even_items = !at || items == column.even_items ? items : -1;
        owners_.push_back(offsets[at]);
      } else if (values[at].shape(0) != sizes_[at]) {
        throw std::invalid_argument("a column has the wrong number of rows");
      }
      column.pieces.push_back(piece);
      owners_.push_back(values[at]);
    }
    columns_.push_back(std::move(column));
  }

  Numbers offsets(size_t index, const Numbers& piece, const Numbers& slot) const {
    const Choice rows = checked(piece, slot);
    const Column& column = columns_.at(index);
    if (!column.varies) throw std::invalid_argument("the column has no offsets");
    Numbers result(rows.count + 1);
    int64_t* out = result.mutable_data();
    out[0] = 0;
    for (size_t i = 0; i < rows.count; ++i) out[i + 1] = out[i] + items(column, rows, i);
    return result;
  }

  void gather(const Numbers& piece, const Numbers& slot, std::vector<py::array> outs) const {
    const Choice rows = checked(piece, slot);
    if (outs.size() != columns_.size()) throw std::invalid_argument("each column needs an array to fill");
    std::vector<char*> targets;
    size_t bytes = 0;
    for (size_t at = 0; at < outs.size(); ++at) {
      const Column& column = columns_[at];
      const bool is_uneven = column.varies && column.even_items < 0;
      int64_t count = is_uneven ? 0 : int64_t(rows.count) * (column.varies ? column.even_items : 1);
      for (size_t i = 0; is_uneven && i < rows.count; ++i) count += items(column, rows, i);
      if (row_width(outs[at]) != column.width || outs[at].shape(0) != count)
        throw std::invalid_argument("an array to fill has the wrong shape");
      targets.push_back(static_cast<char*>(outs[at].mutable_data()));
      bytes += count * column.width;
    }
    stoker::WithoutGil unlocked;
    const Survey survey(rows, sizes_.size());
    for (size_t at = 0; at < columns_.size(); ++at) {
      const bool looks_ahead = survey.is_dense && at + 1 < columns_.size() && !columns_[at + 1].varies;
      const Prefetcher ahead = looks_ahead ? Prefetcher(columns_[at + 1], survey) : Prefetcher();
      copy_column(columns_[at], rows, survey, targets[at], bytes >= kLeastStreamed, ahead);
    }
    finish_streaming();
  }

 private:
  static int64_t items(const Column& column, Choice rows, size_t i) {
    if (column.even_items >= 0) return column.even_items;
    const int64_t* offsets = column.pieces[rows.piece[i]].offsets + rows.slot[i];
    return offsets[1] - offsets[0];
  }

  Choice checked(const Numbers& piece, const Numbers& slot) const {
    if (piece.size() != slot.size()) throw std::invalid_argument("each row needs a piece and a slot");
    const Choice rows{piece.data(), slot.data(), size_t(slot.size())};
    for (size_t i = 0; i < rows.count; ++i)
      if (uint64_t(rows.piece[i]) >= sizes_.size() || rows.slot[i] < 0 || rows.slot[i] >= sizes_[rows.piece[i]])
        throw std::out_of_range("a row lies outside its piece");
    return rows;
  }

  std::vector<int64_t> sizes_;
  std::vector<Column> columns_;
  std::vector<py::array> owners_;
};

// `numpy.concatenate` gives the GIL up and waits for it again once for each piece.
void concatenate(const std::vector<py::array_t<uint8_t, py::array::c_style>>& pieces,
                 py::array_t<uint8_t, py::array::c_style> out) {
  std::vector<std::pair<const uint8_t*, size_t>> spans;
  size_t total = 0;
  for (const auto& piece : pieces) spans.emplace_back(piece.data(), piece.size()), total += piece.size();
  if (total != size_t(out.size())) throw std::invalid_argument("the array to fill has the wrong size");
  uint8_t* to = out.mutable_data();
  stoker::WithoutGil unlocked;
  for (const auto& [from, size] : spans) to = std::copy_n(from, size, to);
}

}  // namespace

PYBIND11_MODULE(_rows, module) {
  py::class_<Gatherer>(module, "Gatherer")
      .def(py::init<std::vector<int64_t>>())
      .def("add", &Gatherer::add)
      .def("offsets", &Gatherer::offsets)
      .def("gather", &Gatherer::gather);
  module.def("concatenate", &concatenate, py::arg("pieces"), py::arg("out").noconvert());
  define_division(module);
}
