// Copies chosen rows out of the pieces of a window, every column in one call and without the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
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

template <size_t Width>
void copy_narrow(const std::vector<Piece>& pieces, Choice rows, char* __restrict out) {
  const Piece* from = pieces.data();
  if (pieces.size() == 1) {
    const char* data = from->data;
    for (size_t i = 0; i < rows.count; ++i) std::memcpy(out + i * Width, data + rows.slot[i] * Width, Width);
    return;
  }
  for (size_t i = 0; i < rows.count; ++i)
    std::memcpy(out + i * Width, from[rows.piece[i]].data + rows.slot[i] * Width, Width);
}

// Random reads from memory wait for it one after another, unless they are announced.
constexpr size_t kAhead = 8;

template <typename Copy>
void each_wide(const Column& column, Choice rows, char* out, Copy copy) {
  const size_t width = column.width, announced = std::min<size_t>(width, 512);
  auto row = [&](size_t i) { return column.pieces[rows.piece[i]].data + rows.slot[i] * width; };
  for (size_t i = 0; i < rows.count; ++i) {
    if (i + kAhead < rows.count)
      for (size_t byte = 0; byte < announced; byte += 64) __builtin_prefetch(row(i + kAhead) + byte);
    copy(out + i * width, row(i), width);
  }
}

void copy_wide(const Column& column, Choice rows, char* out) {
#ifdef __SSE2__
  // A result too large for the cache is written past it, which spares reading what it overwrites.
  if (column.width % 16 == 0 && uintptr_t(out) % 16 == 0 && column.width * rows.count >= (4 << 20)) {
    each_wide(column, rows, out, [](char* to, const char* from, size_t width) {
      for (size_t byte = 0; byte < width; byte += 16)
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + byte),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + byte)));
    });
    return _mm_sfence();
  }
#endif
  each_wide(column, rows, out, [](char* to, const char* from, size_t width) { std::memcpy(to, from, width); });
}

// `runs` holds the index at which each stretch of neighbouring rows starts, and the count of rows.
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

void copy_column(const Column& column, Choice rows, const std::vector<size_t>& runs, char* out) {
  if (column.varies || runs.size() <= rows.count / 8 + 2) return copy_runs(column, rows, runs, out);
  switch (column.width) {
    case 0: return;
    case 1: return copy_narrow<1>(column.pieces, rows, out);
    case 2: return copy_narrow<2>(column.pieces, rows, out);
    case 4: return copy_narrow<4>(column.pieces, rows, out);
    case 8: return copy_narrow<8>(column.pieces, rows, out);
    case 16: return copy_narrow<16>(column.pieces, rows, out);
    default: return copy_wide(column, rows, out);
  }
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
    for (size_t at = 0; at < outs.size(); ++at) {
      const Column& column = columns_[at];
      int64_t count = column.varies ? 0 : int64_t(rows.count);
      for (size_t i = 0; column.varies && i < rows.count; ++i) count += items(column, rows, i);
      if (row_width(outs[at]) != column.width || outs[at].shape(0) != count)
        throw std::invalid_argument("an array to fill has the wrong shape");
      targets.push_back(static_cast<char*>(outs[at].mutable_data()));
    }
    stoker::WithoutGil unlocked;
    std::vector<size_t> runs;
    for (size_t i = 0; i < rows.count; ++i)
      if (!i || rows.piece[i] != rows.piece[i - 1] || rows.slot[i] != rows.slot[i - 1] + 1) runs.push_back(i);
    runs.push_back(rows.count);
    for (size_t at = 0; at < columns_.size(); ++at) copy_column(columns_[at], rows, runs, targets[at]);
  }

 private:
  static int64_t items(const Column& column, Choice rows, size_t i) {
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
