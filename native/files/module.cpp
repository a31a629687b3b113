// The Python face of reads.h.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "../without_gil.h"
#include "reads.h"

namespace py = pybind11;

namespace {

using stoker::without_gil;
using Bytes = py::array_t<uint8_t, py::array::c_style>;
using Ints = py::array_t<int64_t, py::array::c_style>;

py::tuple read_files(const std::string& prefix, const Bytes& names, const Ints& name_offsets, const Ints& rows,
                     int64_t largest, const py::function& allocate) {
  const py::ssize_t count = rows.size();
  Ints offsets(count + 1);
  int64_t* ends = offsets.mutable_data();
  std::vector<std::string> paths;
  std::vector<int> outcomes(count);
  without_gil([&] {
    paths.reserve(count);
    for (const int64_t* row = rows.data(); row < rows.data() + count; ++row) {
      if (*row < 0 || *row + 1 >= name_offsets.size()) throw std::out_of_range("no such file in the listing");
      const int64_t from = name_offsets.data()[*row], to = name_offsets.data()[*row + 1];
      if (from < 0 || from > to || to > names.size()) throw std::out_of_range("a name lies outside the names");
      paths.emplace_back(prefix).append(names.data() + from, names.data() + to);
      // The system would stop at a NUL and open another file. No file has the empty name.
      if (paths.back().find('\0') != std::string::npos) paths.back().clear();
    }
    stoker::measure_files(paths, largest, ends, outcomes.data());
  });

  Bytes data = allocate(ends[count]);
  if (data.size() < ends[count]) throw std::length_error("the buffer is too small for the files");
  uint8_t* out = data.mutable_data();
  without_gil([&] { stoker::read_files(paths, ends, out, outcomes.data()); });

  std::map<py::ssize_t, int> failures;
  for (py::ssize_t i = 0; i < count; ++i) {
    if (outcomes[i] != 0) failures[i] = outcomes[i];
  }
  return py::make_tuple(data, offsets, failures);
}

int read_ranges(const std::string& path, int64_t size, int64_t modified_ns, const Ints& starts, const Ints& lengths,
                Bytes out, uint64_t inode, int64_t changed_ns) {
  if (starts.size() != lengths.size()) throw std::length_error("each range needs a start and a length");
  uint8_t* first = out.mutable_data();
  int outcome = 0;
  without_gil([&] {
    int64_t room = out.size();
    for (py::ssize_t i = 0; i < starts.size(); ++i) {
      const int64_t start = starts.data()[i], length = lengths.data()[i];
      if (start < 0 || start > size || length < 0 || length > std::min(room, size - start)) {
        throw std::out_of_range("a range lies outside the file or the buffer");
      }
      room -= length;
    }
    const stoker::Stamp stamp{size, modified_ns, inode, changed_ns};
    outcome = stoker::read_ranges(path, stamp, starts.data(), lengths.data(), starts.size(), first);
  });
  return outcome;
}

}  // namespace

PYBIND11_MODULE(_files, module) {
  module.def("read_files", &read_files);
  module.def("read_ranges", &read_ranges, py::arg("path"), py::arg("size"), py::arg("modified_ns"),
             py::arg("starts"), py::arg("lengths"), py::arg("out").noconvert(), py::arg("inode") = 0,
             py::arg("changed_ns") = 0);
}
