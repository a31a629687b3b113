#include "example.h"

#include <cstring>

namespace stoker {
namespace {

enum Wire { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

bool read_varint(std::string_view& rest, uint64_t& value) {
  value = 0;
  for (size_t i = 0; i < 10 && i < rest.size(); ++i) {
    value |= static_cast<uint64_t>(rest[i] & 0x7F) << 7 * i;
    if (!(rest[i] & 0x80)) {
      rest.remove_prefix(i + 1);
      return true;
    }
  }
  return false;
}

// Calls visit(number, wire type, payload) for each field. False if the message is malformed or `visit` says so.
template <typename Visit>
bool each_field(std::string_view rest, Visit visit) {
  while (!rest.empty()) {
    uint64_t tag, size;
    if (!read_varint(rest, tag) || tag < 8) return false;
    const auto wire = static_cast<int>(tag & 7);
    if (wire == kVarint) {
      std::string_view after = rest;
      if (!read_varint(after, size)) return false;
      size = rest.size() - after.size();
    } else if (wire == kFixed32 || wire == kFixed64) {
      size = wire == kFixed32 ? 4 : 8;
    } else if (wire != kDelimited || !read_varint(rest, size)) {
      return false;
    }
    if (size > rest.size() || !visit(tag >> 3, wire, rest.substr(0, size))) return false;
    rest.remove_prefix(size);
  }
  return true;
}

void forget_row(Feature* feature, int64_t row) {
  while (feature && !feature->rows.empty() && feature->rows.back() == row) {
    const auto count = static_cast<size_t>(feature->counts.back());
    if (feature->kind == kFloat) {
      feature->floats.resize(feature->floats.size() - count);
    } else {
      feature->ints.resize(feature->ints.size() - count * (feature->kind == kBytes ? 2 : 1));
    }
    feature->rows.pop_back();
    feature->counts.pop_back();
  }
}

// Calls visit(feature) for each step of the feature list in a map's entry.
template <typename Visit>
bool each_step(std::string_view entry, Visit visit) {
  return each_field(entry, [&](uint64_t number, int wire, std::string_view steps) {
    return number != 2 || wire != kDelimited || each_field(steps, [&](uint64_t number, int wire, std::string_view step) {
      return number != 1 || wire != kDelimited || visit(step);
    });
  });
}

}  // namespace

void ExampleParser::want(std::string_view name) {
  choosy_ = true;
  slots_[name];
}

bool ExampleParser::add(int64_t row, std::string_view record) {
  return each_field(record, [&](uint64_t number, int wire, std::string_view entries) {
    // Field 2 has a SequenceExample's feature lists. Anything else is another message, whose values would be lost.
    if (number > 2 || wire != kDelimited) return false;
    const bool has_steps = number == 2;
    return each_field(entries, [&](uint64_t number, int wire, std::string_view entry) {
      return number != 1 || wire != kDelimited || add_entry(row, entry, has_steps);
    });
  });
}

bool ExampleParser::add_entry(int64_t row, std::string_view entry, bool has_steps) {
  std::string_view name;
  const bool sound = each_field(entry, [&](uint64_t number, int wire, std::string_view payload) {
    if (number == 1 && wire == kDelimited) name = payload;
    return true;
  });
  if (!sound || (choosy_ && !slots_.count(name))) return sound;

  // As in any protobuf, a later entry replaces an earlier one, and so does a later member of a oneof.
  Slots& slots = slots_[name];
  for (int kind = kBytes; kind <= kInt; ++kind) forget_row(slots.of_kind[kind + kSteps * has_steps], row);
  if (has_steps) return add_steps(row, name, entry, slots);
  Feature* current = nullptr;
  return each_field(entry, [&](uint64_t number, int wire, std::string_view value) {
    if (number != 2 || wire != kDelimited) return true;
    return each_field(value, [&](uint64_t kind, int wire, std::string_view list) {
      if (kind > kInt || wire != kDelimited) return true;
      Feature*& feature = slots.of_kind[kind];
      if (!feature) feature = &features.emplace_back(Feature{name, static_cast<Kind>(kind), false, {}, {}, {}, {}});
      if (feature != current) {
        forget_row(current, row);
        current = feature;
        feature->rows.push_back(row);
        feature->counts.push_back(0);
      }
      return add_list(*feature, list);
    });
  });
}

bool ExampleParser::add_steps(int64_t row, std::string_view name, std::string_view entry, Slots& slots) {
  // All steps must be of one kind, though an empty one need not name it.
  uint64_t kind = kNone;
  const bool sound = each_step(entry, [&](std::string_view step) {
    return each_field(step, [&](uint64_t number, int wire, std::string_view) {
      if (number > kInt || wire != kDelimited) return true;
      if (kind == kNone) kind = number;
      return kind == number;
    });
  });
  if (!sound || kind == kNone) return sound;
  Feature*& feature = slots.of_kind[kind + kSteps];
  if (!feature) feature = &features.emplace_back(Feature{name, static_cast<Kind>(kind), true, {}, {}, {}, {}});
  return each_step(entry, [&](std::string_view step) {
    feature->rows.push_back(row);
    feature->counts.push_back(0);
    return each_field(step, [&](uint64_t number, int wire, std::string_view list) {
      return number != kind || wire != kDelimited || add_list(*feature, list);
    });
  });
}

bool ExampleParser::add_list(Feature& feature, std::string_view list) {
  int64_t& count = feature.counts.back();
  return each_field(list, [&](uint64_t number, int wire, std::string_view payload) {
    if (number != 1) return true;
    if (feature.kind == kBytes && wire == kDelimited) {
      feature.ints.push_back(payload.data() - base_);
      feature.ints.push_back(static_cast<int64_t>(payload.size()));
      ++count;
    } else if (feature.kind == kFloat && (wire == kDelimited || wire == kFixed32) && !payload.empty()) {
      if (payload.size() % 4) return false;
      const size_t before = feature.floats.size();
      feature.floats.resize(before + payload.size() / 4);
      std::memcpy(&feature.floats[before], payload.data(), payload.size());
      count += static_cast<int64_t>(payload.size() / 4);
    } else if (feature.kind == kInt && (wire == kDelimited || wire == kVarint)) {
      for (uint64_t value; !payload.empty(); ++count) {
        if (!read_varint(payload, value)) return false;
        feature.ints.push_back(static_cast<int64_t>(value));
      }
    }
    return true;
  });
}

}  // namespace stoker
