// The loops of tokenize and pack_tokens. `stoker.tokens.plain` is the same in Python, and documents them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "../without_gil.h"
#include "best_fit.h"

namespace py = pybind11;

namespace {

using Ints = py::array_t<int64_t, py::array::c_style>;
using Labels = py::array_t<int32_t, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Row r holds the pieces from `bounds[r]` to `bounds[r + 1]`, which must fit in it.
void check_rows(const Ints& sizes, const Ints& bounds, const py::array& out) {
  require(out.ndim() == 2 && (out.flags() & py::array::c_style), "the rows must be one C-ordered matrix");
  require(bounds.size() == out.shape(0) + 1, "each row needs its bounds");
  const int64_t* bound = bounds.data();
  for (py::ssize_t row = 0; row < out.shape(0); ++row) {
    require(0 <= bound[row] && bound[row] <= bound[row + 1] && bound[row + 1] <= sizes.size(), "bad bounds");
    int64_t room = out.shape(1);
    for (const int64_t* size = sizes.data() + bound[row]; size < sizes.data() + bound[row + 1]; room -= *size++) {
      require(0 <= *size && *size <= room, "the pieces do not fit in their row");
    }
  }
}

Ints best_fit(const Ints& sizes, int64_t length) {
  const auto fits = [&](int64_t size) { return 0 < size && size <= length; };
  require(length > 0 && std::all_of(sizes.data(), sizes.data() + sizes.size(), fits), "a piece does not fit");
  Ints rows(sizes.size());
  int64_t* const out = rows.mutable_data();
  stoker::without_gil([&] { stoker::best_fit(sizes.data(), sizes.size(), length, out); });
  return rows;
}

void lay_out(const py::array& tokens, const Ints& starts, const Ints& sizes, const Ints& bounds,
             const py::array& pad, py::array out) {
  check_rows(sizes, bounds, out);
  const py::ssize_t width = out.itemsize(), rows = out.shape(0), length = out.shape(1);
  require(tokens.dtype().equal(out.dtype()) && pad.dtype().equal(out.dtype()), "the types differ");
  require((tokens.flags() & py::array::c_style) && pad.size() == 1 && starts.size() == sizes.size(), "bad shapes");
  for (py::ssize_t piece = 0, count = tokens.size(); piece < sizes.size(); ++piece) {
    const int64_t start = starts.data()[piece];
    require(0 <= start && sizes.data()[piece] <= count - start, "a piece lies outside the tokens");
  }
  const auto* from = static_cast<const char*>(tokens.data());
  auto* to = static_cast<char*>(out.mutable_data());
  stoker::without_gil([&] {
    for (py::ssize_t row = 0; row < rows; ++row) {
      char* const end = to + length * width;
      for (int64_t piece = bounds.data()[row]; piece < bounds.data()[row + 1]; ++piece) {
        std::memcpy(to, from + starts.data()[piece] * width, sizes.data()[piece] * width);
        to += sizes.data()[piece] * width;
      }
      for (; to < end; to += width) std::memcpy(to, pad.data(), width);
    }
  });
}

void label(const Ints& sizes, const Ints& bounds, Labels segment_ids, Labels positions) {
  check_rows(sizes, bounds, segment_ids);
  require(positions.size() == segment_ids.size(), "the two results differ in size");
  const py::ssize_t rows = segment_ids.shape(0), length = segment_ids.shape(1);
  int32_t* segment = segment_ids.mutable_data();
  int32_t* position = positions.mutable_data();
  stoker::without_gil([&] {
    for (py::ssize_t row = 0; row < rows; ++row) {
      int64_t room = length;
      int32_t number = 0;
      for (int64_t piece = bounds.data()[row]; piece < bounds.data()[row + 1]; ++piece) {
        const int64_t size = sizes.data()[piece];
        segment = std::fill_n(segment, size, ++number);
        std::iota(position, position + size, 0);
        position += size, room -= size;
      }
      segment = std::fill_n(segment, room, 0);
      position = std::fill_n(position, room, 0);
    }
  });
}

void label_causal(const Ints& sizes, const Ints& bounds, const Ints& targets, Ints positions, Ints labels) {
  constexpr int64_t kIgnored = -100;
  check_rows(sizes, bounds, labels);
  require(targets.size() == labels.size() && positions.size() == labels.size(), "the arrays differ in size");
  const py::ssize_t rows = labels.shape(0), length = labels.shape(1);
  int64_t* const position = positions.mutable_data();
  int64_t* const label = labels.mutable_data();
  stoker::without_gil([&] {
    for (py::ssize_t row = 0; row < rows; ++row) {
      int64_t at = row * length;
      const int64_t end = at + length;
      for (int64_t piece = bounds.data()[row]; piece < bounds.data()[row + 1]; ++piece) {
        const int64_t size = sizes.data()[piece];
        std::iota(position + at, position + at + size, int64_t{0});
        std::copy_n(targets.data() + at, size, label + at);
        if (size) label[at] = kIgnored;
        at += size;
      }
      std::fill(position + at, position + end, 0);
      std::fill(label + at, label + end, kIgnored);
    }
  });
}

void enclose(const py::array_t<uint32_t, py::array::c_style>& ids, const Ints& offsets, const Ints& first,
             const Ints& last, Ints out) {
  const int64_t* const offset = offsets.data();
  const py::ssize_t count = offsets.size() - 1, before = first.size(), after = last.size();
  require(count >= 0 && offset[0] == 0 && offset[count] == ids.size(), "the offsets do not span the ids");
  require(std::is_sorted(offset, offset + count + 1), "the offsets must ascend");
  require(out.size() == ids.size() + count * (before + after), "the result has the wrong size");
  int64_t* to = out.mutable_data();
  stoker::without_gil([&] {
    for (py::ssize_t row = 0; row < count; ++row) {
      to = std::copy_n(first.data(), before, to);
      to = std::copy(ids.data() + offset[row], ids.data() + offset[row + 1], to);
      to = std::copy_n(last.data(), after, to);
    }
  });
}

}  // namespace

PYBIND11_MODULE(_tokens, module) {
  module.def("best_fit", &best_fit);
  module.def("lay_out", &lay_out);
  module.def("label", &label, py::arg("sizes"), py::arg("bounds"), py::arg("segment_ids").noconvert(),
             py::arg("positions").noconvert());
  module.def("label_causal", &label_causal, py::arg("sizes"), py::arg("bounds"), py::arg("targets"),
             py::arg("positions").noconvert(), py::arg("labels").noconvert());
  module.def("enclose", &enclose, py::arg("ids"), py::arg("offsets"), py::arg("first"), py::arg("last"),
             py::arg("out").noconvert());
}
