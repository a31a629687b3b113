#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "../without_gil.h"
#include "crc32c.h"
#include "example.h"

namespace py = pybind11;

namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;
using Ints = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

std::vector<std::string_view> ranges(const Bytes& data, const Ints& starts, const Ints& sizes) {
  if (starts.size() != sizes.size()) throw py::value_error("starts and sizes differ in length");
  std::vector<std::string_view> views;
  views.reserve(starts.size());
  for (py::ssize_t i = 0; i < starts.size(); ++i) {
    const int64_t start = starts.data()[i], size = sizes.data()[i];
    if (start < 0 || size < 0 || size > data.size() - start) throw py::value_error("a range is outside the data");
    views.emplace_back(reinterpret_cast<const char*>(data.data()) + start, size);
  }
  return views;
}

template <typename T>
py::array_t<T> to_array(const std::vector<T>& values) {
  return py::array_t<T>(values.size(), values.data());
}

py::array_t<uint32_t> crc32c(const Bytes& data, const Ints& starts, const Ints& sizes, bool portable) {
  const auto views = ranges(data, starts, sizes);
  std::vector<uint32_t> sums;
  {
    stoker::WithoutGil unlocked;
    for (auto view : views) {
      sums.push_back(stoker::crc32c(reinterpret_cast<const uint8_t*>(view.data()), view.size(), portable));
    }
  }
  return to_array(sums);
}

py::tuple parse_examples(const Bytes& data, const Ints& starts, const Ints& sizes,
                         const std::vector<std::string>& wanted) {
  const auto records = ranges(data, starts, sizes);
  stoker::ExampleParser parser(reinterpret_cast<const char*>(data.data()));
  std::vector<int64_t> malformed;
  {
    stoker::WithoutGil unlocked;
    for (const auto& name : wanted) parser.want(name);
    for (int64_t row = 0; row < static_cast<int64_t>(records.size()); ++row) {
      if (!parser.add(row, records[row])) malformed.push_back(row);
    }
  }
  py::list features;
  for (const auto& feature : parser.features) {
    py::object values = to_array(feature.ints);
    if (feature.kind == stoker::kFloat) values = to_array(feature.floats);
    const int kind = feature.kind + stoker::kSteps * feature.has_steps;
    features.append(py::make_tuple(py::bytes(std::string(feature.name)), kind, to_array(feature.rows),
                                   to_array(feature.counts), values));
  }
  return py::make_tuple(features, py::cast(malformed));
}

}  // namespace

PYBIND11_MODULE(_records, m) {
  m.def("crc32c", crc32c, py::arg("data"), py::arg("starts"), py::arg("sizes"), py::arg("portable") = false);
  m.def("parse_examples", parse_examples, py::arg("data"), py::arg("starts"), py::arg("sizes"),
        py::arg("wanted"));
}
