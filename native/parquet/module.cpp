// The Python face of the Parquet kernel. src/stoker/_parquet.pyi documents it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>

#include "../without_gil.h"
#include "chunk.h"
#include "thrift.h"

namespace py = pybind11;
using namespace stoker::parquet;

namespace {

Bytes bytes_in(std::string_view data) {
  const auto* const first = reinterpret_cast<const uint8_t*>(data.data());
  return {first, first + data.size()};
}

Bytes bytes_in(const py::buffer_info& info) {
  if (info.ndim != 1 || info.itemsize != 1 || info.strides[0] != 1) throw py::value_error("expected bytes");
  return bytes_in(std::string_view{static_cast<const char*>(info.ptr), static_cast<size_t>(info.size)});
}

// Fields 2 to 4 of FileMetaData are the schema, the rows and the row groups. Field 3 of a RowGroup is its rows.
py::tuple find_row_groups(std::string_view footer) {
  Bytes in = bytes_in(footer);
  const uint8_t* const first = in.at;
  size_t schema_end = 0, start = 0;
  std::vector<size_t> bounds;
  std::vector<int64_t> rows;
  {
    stoker::WithoutGil unlocked;
    thrift::fields(in, [&](int id, int type) {
      if (id == 3) schema_end = in.at - first;
      if (id != 4) return false;
      require(type == thrift::kList && bounds.empty());
      start = in.at - first;
      thrift::List groups = thrift::list(in);
      require(groups.type == thrift::kStruct || !groups.count);
      for (bounds.push_back(in.at - first); groups.count; --groups.count) {
        rows.push_back(-1);
        thrift::fields(in, [&](int member, int kind) {
          if (member != 3 || kind != thrift::kI64) return false;
          rows.back() = thrift::integer(in);
          return true;
        });
        bounds.push_back(in.at - first);
      }
      return true;
    });
    require(!bounds.empty());
  }
  return py::make_tuple(schema_end, start, bounds, rows);
}

// Field 1 of a RowGroup is its column chunks, and field 3 of each of those its ColumnMetaData.
std::vector<std::array<int64_t, 6>> find_chunks(std::string_view row_group) {
  constexpr std::array kWanted{4, 5, 6, 7, 9, 11};
  Bytes in = bytes_in(row_group);
  std::vector<std::array<int64_t, 6>> chunks;
  const auto read_number = [&](int id, int type) {
    const auto found = std::find(kWanted.begin(), kWanted.end(), id);
    if (found == kWanted.end() || (type != thrift::kI32 && type != thrift::kI64)) return false;
    chunks.back()[found - kWanted.begin()] = thrift::integer(in);
    return true;
  };
  thrift::fields(in, [&](int id, int type) {
    if (id != 1 || type != thrift::kList) return false;
    for (uint64_t left = thrift::list(in).count; left; --left) {
      chunks.emplace_back().fill(-1);
      thrift::fields(in, [&](int member, int kind) {
        if (member != 3 || kind != thrift::kStruct) return false;
        thrift::fields(in, read_number);
        return true;
      });
    }
    return true;
  });
  return chunks;
}

// Whether Snappy compressed a chunk, its values and its rows, and its start and length in the stored bytes.
using Place = std::tuple<bool, size_t, size_t, size_t, size_t>;
using Request = std::tuple<py::buffer, std::vector<Place>, unsigned, unsigned, bool, py::buffer, py::buffer>;

std::vector<int64_t> decode_columns(size_t rows, const std::vector<Request>& requests) {
  std::vector<py::buffer_info> held;
  const auto bytes_of = [&](const py::buffer& buffer, bool written) {
    const py::buffer_info& info = held.emplace_back(buffer.request(written));
    const bool aligned = !written || reinterpret_cast<uintptr_t>(info.ptr) % 8 == 0;
    if (info.ndim != 1 || info.strides[0] != info.itemsize || !aligned) throw py::value_error("expected aligned bytes");
    return std::pair(static_cast<uint8_t*>(info.ptr), static_cast<size_t>(info.size * info.itemsize));
  };
  std::vector<Column> columns;
  for (const auto& [stored, places, width, max_definition, is_list, values, shape] : requests) {
    const auto [from, size] = bytes_of(stored, false);
    const auto [out, out_size] = bytes_of(values, true);
    const auto [extra, extra_size] = bytes_of(shape, true);
    if ((width != 4 && width != 8) || rows >> 40 || extra_size < (is_list ? 8 * (rows + 1) : (rows + 7) / 8)) {
      throw py::value_error("a buffer does not fit its column");
    }
    std::vector<Chunk> chunks;
    for (const auto& [snappy, count, own_rows, start, length] : places) {
      if (start > size || length > size - start) throw py::value_error("a chunk lies outside its bytes");
      chunks.push_back({{from + start, from + start + length}, snappy, count, own_rows});
    }
    columns.push_back({std::move(chunks), width, max_definition, rows, out, out_size / width,
                       is_list ? reinterpret_cast<int64_t*>(extra) : nullptr, is_list ? nullptr : extra});
  }
  stoker::WithoutGil unlocked;
  // Kept between calls, since fresh pages cost more than decoding into them; unless a page was huge.
  thread_local Scratch scratch;
  std::vector<int64_t> nulls;
  for (const Column& column : columns) {
    try {
      nulls.push_back(decode(column, scratch));
    } catch (const Unreadable&) {
      nulls.push_back(-1);
    }
  }
  if (scratch.page.size() + scratch.dictionary.size() > 4 << 20) scratch = {};
  return nulls;
}

}  // namespace

PYBIND11_MODULE(_parquet, module) {
  module.def("find_row_groups", &find_row_groups);
  module.def("find_chunks", &find_chunks);
  module.attr("READS_SNAPPY") = true;
  module.def("read_page_header", [](const py::buffer& data) { return read_page_header(bytes_in(data.request())); });
  module.def("count_rows", [](const py::buffer& body, bool snappy, unsigned width, size_t values) {
    const py::buffer_info info = body.request();
    const Bytes bytes = bytes_in(info);
    stoker::WithoutGil unlocked;
    return count_rows(bytes, snappy, width, values);
  });
  module.def("decode_columns", &decode_columns);
}
