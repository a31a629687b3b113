// One axis of a pass as a table: which inputs each output blends, and with what weights.
// Crops, flips and reflected padding cost nothing further, since they only choose and order its entries.
#pragma once

#include <vector>

#include "geometry.h"

namespace stoker {

constexpr int kWeightBits = 14;

// Where a position outside `count` pixels takes its pixel from, for any border but a constant one.
int position_inside(int at, int count, Border border);

struct Taps {
  int before = 0, count = 0, after = 0;  // outputs that are filled, computed, filled
  int origin = 0, extent = 0;            // the inputs that they read
  int width = 1;                         // inputs to an output; at 1 it is a copy, and there are no weights
  std::vector<int> starts;               // each output's first input, from `origin`
  std::vector<int16_t> weights;          // `pitch()` to an output

  int pitch() const { return (width + 1) & ~1; }  // vector code takes weights in pairs
  const int16_t* weights_of(int output) const { return weights.data() + size_t(output) * pitch(); }

  // The input was shrunk by `shrink` in the DCT.
  void build(const Axis& axis, const Pass& pass, int shrink);

 private:
  void pick(const Axis& axis, bool nearest);
  void weigh(const Axis& axis, Filter filter, int shrink);

  std::vector<int> nearest_;
  std::vector<double> sums_;
};

}  // namespace stoker
