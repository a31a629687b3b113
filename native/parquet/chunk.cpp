#include "chunk.h"

#include "hybrid.h"
#include "snappy.h"
#include "thrift.h"

namespace stoker::parquet {
namespace {

// The numbers of parquet.thrift.
enum PageType { kDataPage = 0, kDictionaryPage = 2, kDataPageV2 = 3 };
enum Encoding { kPlain = 0, kPlainDictionary = 2, kRle = 3, kRleDictionary = 8 };

// A struct's 32-bit fields by their ids; -1 where absent.
struct Numbers : std::array<int64_t, 9> {
  Numbers() { fill(-1); }

  bool read(Bytes& in, int id, int type) {
    if (id < 0 || id >= static_cast<int>(size())) return false;
    if (type == thrift::kTrue || type == thrift::kFalse) (*this)[id] = type == thrift::kTrue;
    if (type == thrift::kI32) (*this)[id] = static_cast<uint32_t>(thrift::integer(in));
    return type == thrift::kI32;
  }
};

struct Page {
  int64_t type, count, encoding;
  // The size of `body` once decompressed.
  int64_t size;
  bool compressed = true;
  Bytes body;
  // In version 2 the levels lie before the body, and are never compressed.
  Bytes repetitions{}, definitions{};
  bool levels_are_rle[2] = {true, true};
};

uint32_t crc32(Bytes in) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> made{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
        table[byte] = crc;
      }
    }
    return made;
  }();
  uint32_t crc = ~0u;
  for (; in.size() >= 8; in.at += 8) {
    const uint64_t word = load<uint64_t>(in.at) ^ crc;
    crc = 0;
    for (int index = 0; index < 8; ++index) crc ^= tables[7 - index][word >> 8 * index & 255];
  }
  while (in.size()) crc = crc >> 8 ^ tables[0][(crc ^ in.byte()) & 255];
  return ~crc;
}

// Returns the id of the inner struct, which tells the kind of page.
int64_t read_header(Bytes& in, Numbers& outer, Numbers& inner) {
  int64_t inner_id = 0;
  thrift::fields(in, [&](int id, int type) {
    if (type != thrift::kStruct) return outer.read(in, id, type);
    if (id != 5 && id != 7 && id != 8) return false;
    inner_id = id;
    thrift::fields(in, [&](int member, int kind) { return inner.read(in, member, kind); });
    return true;
  });
  return inner_id;
}

Page next_page(Bytes& in) {
  Numbers outer, inner;
  const int64_t inner_id = read_header(in, outer, inner);
  Page page;
  page.type = outer[1];
  require(inner_id == page.type + 5 && inner[1] >= 0);
  page.size = outer[2];
  page.body = in.take(outer[3]);
  require(outer[4] < 0 || outer[4] == crc32(page.body));
  page.count = inner[1];
  page.encoding = inner[page.type == kDataPageV2 ? 4 : 2];
  if (page.type == kDataPageV2) {
    page.repetitions = page.body.take(inner[6]);
    page.definitions = page.body.take(inner[5]);
    page.size -= inner[5] + inner[6];
    page.compressed = inner[7] != 0;
  } else if (page.type == kDataPage) {
    page.levels_are_rle[0] = inner[4] == kRle;
    page.levels_are_rle[1] = inner[3] == kRle;
  }
  return page;
}

Bytes contents(const Page& page, bool snappy, std::vector<uint8_t>& room) {
  if (!snappy || !page.compressed || (page.size == 0 && page.body.size() == 0)) return page.body;
  // Snappy writes at most 64 bytes for every 3, so a greater claim is damage and gets no memory.
  const size_t size = page.size;
  require(page.size >= 0 && size <= 22 * page.body.size());
  if (room.size() < size + kSnappySlack) room.resize(size + kSnappySlack);
  unsnap(page.body, room.data(), size);
  return {room.data(), room.data() + size};
}

class Decoder {
 public:
  Decoder(const Column& column, Scratch& scratch) : column_(column), scratch_(scratch) {}

  template <typename T>
  size_t run() {
    for (const Chunk& chunk : column_.chunks) decode_chunk<T>(chunk);
    require(done_ == column_.count && rows_ == column_.rows);
    if (column_.offsets) column_.offsets[rows_] = done_;
    return nulls_;
  }

 private:
  template <typename T>
  void decode_chunk(const Chunk& chunk) {
    require(chunk.values <= column_.count - done_ && chunk.rows <= column_.rows - rows_);
    require(column_.offsets ? chunk.rows > 0 : chunk.values == chunk.rows);
    const size_t first_value = done_, first_row = rows_;
    dictionary_ = {};
    for (Bytes in = chunk.stored; done_ < first_value + chunk.values;) {
      const Page page = next_page(in);
      if (page.type == kDictionaryPage) {
        require(!dictionary_.at && (page.encoding == kPlain || page.encoding == kPlainDictionary));
        dictionary_ = contents(page, chunk.snappy, scratch_.dictionary).take(page.count * sizeof(T));
      } else {
        require(size_t(page.count) <= first_value + chunk.values - done_);
        data_page<T>(page, chunk.snappy);
      }
    }
    if (!column_.offsets) rows_ = done_;
    require(rows_ == first_row + chunk.rows);
    require(!column_.offsets || size_t(column_.offsets[first_row]) == first_value);
  }

  template <typename T>
  void data_page(Page page, bool snappy) {
    const size_t count = page.count;
    const bool plain = page.encoding == kPlain;
    require(plain || page.encoding == kPlainDictionary || page.encoding == kRleDictionary);
    Bytes body = contents(page, snappy, scratch_.page);
    if (page.type == kDataPage) {
      require((!column_.offsets || page.levels_are_rle[0]) && (!column_.max_definition || page.levels_are_rle[1]));
      if (column_.offsets) page.repetitions = body.take(body.number(4));
      if (column_.max_definition) page.definitions = body.take(body.number(4));
    }
    if (column_.offsets) find_lists(page.repetitions, count);
    size_t present = column_.max_definition ? count - find_nulls(page.definitions, count) : count;

    T* const out = reinterpret_cast<T*>(column_.values) + done_;
    if (plain) {
      std::memcpy(out, body.take(present * sizeof(T)).at, present * sizeof(T));
    } else if (present) {
      look_up(body, present, dictionary_, out);
    }
    // Moves the values to their rows, from the last one back, until no null is left before them.
    for (size_t row = count; row > present;) {
      --row;
      const bool valid = column_.validity[(done_ + row) / 8] >> (done_ + row) % 8 & 1;
      present -= valid;
      out[row] = valid ? out[present] : 0;
    }
    done_ += count;
  }

  // A repetition level of 0 starts a row.
  void find_lists(Bytes levels, size_t count) {
    size_t at = done_;
    const auto start_row = [&](size_t value) {
      require(rows_ < column_.rows);
      column_.offsets[rows_++] = value;
    };
    walk_runs(
        levels, 1, count,
        [&](uint32_t level, size_t run) {
          require(level <= 1);
          for (size_t index = 0; level == 0 && index < run; ++index) start_row(at + index);
          at += run;
        },
        [&](Bytes from, size_t run) {
          each_zero(from, run, [&](size_t index) { start_row(at + index); });
          at += run;
        });
  }

  // Returns the nulls of this page.
  size_t find_nulls(Bytes levels, size_t count) {
    const unsigned top = column_.max_definition, width = 32 - __builtin_clz(top);
    const size_t before = nulls_;
    size_t at = done_;
    const auto mark = [&](size_t row) {
      require(!column_.offsets);
      if (!nulls_++) std::memset(column_.validity, 255, (column_.rows + 7) / 8);
      column_.validity[row / 8] &= ~(1u << row % 8);
    };
    walk_runs(
        levels, width, count,
        [&](uint32_t level, size_t run) {
          require(level <= top);
          for (size_t index = 0; level < top && index < run; ++index) mark(at + index);
          at += run;
        },
        [&](Bytes from, size_t run) {
          if (width == 1) {
            each_zero(from, run, [&](size_t index) { mark(at + index); });
          } else {
            for (size_t index = 0; index < run; ++index) require(packed_value(from.at, width, index) == top);
          }
          at += run;
        });
    return nulls_ - before;
  }

  const Column& column_;
  Scratch& scratch_;
  Bytes dictionary_{};
  size_t done_ = 0, rows_ = 0, nulls_ = 0;
};

}  // namespace

std::array<int64_t, 8> read_page_header(Bytes in) {
  Numbers outer, inner;
  const uint8_t* const first = in.at;
  read_header(in, outer, inner);
  return {in.at - first, outer[1], outer[2], outer[3], inner[1], inner[2], inner[3], inner[4]};
}

std::pair<size_t, bool> count_rows(Bytes body, bool snappy, unsigned width, size_t values) {
  std::vector<uint8_t> start;
  if (snappy) {
    start = unsnap_start(body, 4 + size_t{load<uint32_t>(unsnap_start(body, 4).data())});
    body = {start.data(), start.data() + start.size()};
  }
  size_t rows = 0, done = 0;
  bool starts_a_row = false;
  const auto see = [&](uint32_t level, size_t run) {
    starts_a_row |= !done && !level;
    rows += level ? 0 : run;
    done += run;
  };
  walk_runs(body.take(body.number(4)), width, values, see, [&](Bytes from, size_t run) {
    if (width == 1 && done) return each_zero(from, run, [&](size_t) { ++rows; });
    for (size_t index = 0; index < run; ++index) see(packed_value(from.at, width, index), 1);
  });
  return {rows, starts_a_row};
}

size_t decode(const Column& column, Scratch& scratch) {
  require(column.offsets || column.max_definition <= 1);
  Decoder decoder(column, scratch);
  return column.width == 4 ? decoder.run<uint32_t>() : decoder.run<uint64_t>();
}

}  // namespace stoker::parquet
