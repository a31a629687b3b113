// Turns serialised tf.train.Example and SequenceExample messages into columns.
#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace stoker {

// The field numbers of tf.train.Feature's oneof.
enum Kind { kNone = 0, kBytes = 1, kFloat = 2, kInt = 3 };
// Added to the kind of a feature list, whose `rows` has an entry for each step.
constexpr int kSteps = 4;

// The values that one feature has of one kind.
struct Feature {
  std::string_view name;
  Kind kind;
  bool has_steps;
  std::vector<int64_t> rows, counts;
  // Integers; for bytes, the start and the size of each value.
  std::vector<int64_t> ints;
  std::vector<float> floats;
};

class ExampleParser {
 public:
  // Starts of bytes values count from `base`. Names point into the records, which must outlive the parser.
  explicit ExampleParser(const char* base) : base_(base) {}

  // Keeps only the features named by calls of this, if there were any.
  void want(std::string_view name);
  // False for a record that is neither. Some of its features may have been added all the same.
  bool add(int64_t row, std::string_view record);

  std::deque<Feature> features;

 private:
  struct Slots {
    Feature* of_kind[2 * kSteps] = {};
  };
  bool add_entry(int64_t row, std::string_view entry, bool has_steps);
  bool add_steps(int64_t row, std::string_view name, std::string_view entry, Slots& slots);
  bool add_list(Feature& feature, std::string_view list);

  const char* base_;
  bool choosy_ = false;
  std::unordered_map<std::string_view, Slots> slots_;
};

}  // namespace stoker
