// Decodes the commonest column chunks: numbers, or lists of numbers, plain or dictionary-encoded.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "bytes.h"

namespace stoker::parquet {

// What one row group holds of a column.
struct Chunk {
  Bytes stored;
  bool snappy;
  size_t values, rows;
};

// The chunks of one or more row groups, which are decoded end to end.
struct Column {
  std::vector<Chunk> chunks;
  // Of a value: 4 or 8 bytes.
  unsigned width;
  unsigned max_definition;
  size_t rows;
  // Room for exactly the chunks' values, nulls included.
  uint8_t* values;
  size_t count;
  // For a list, room for `rows + 1` offsets; else null.
  int64_t* offsets;
  // For a column that is no list, room for a bit a row. It is written only if there are nulls.
  uint8_t* validity;
};

// Memory that is used again for each page.
struct Scratch {
  std::vector<uint8_t> page, dictionary;
};

// Returns the number of nulls. Throws Unreadable for damage, other encodings, and lists that are null, are
// empty or hold nulls.
size_t decode(const Column& column, Scratch& scratch);

// See src/stoker/_parquet.pyi for these two.
std::array<int64_t, 8> read_page_header(Bytes in);
std::pair<size_t, bool> count_rows(Bytes body, bool snappy, unsigned width, size_t values);

}  // namespace stoker::parquet
