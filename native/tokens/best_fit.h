#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

// Packs pieces of 1 to `length` tokens, largest first, each into the fullest row that has room for it. Equal
// pieces go in their own order, and of equally full rows the one that was added to last is taken. Rows are
// numbered in the order of their first pieces.
void best_fit(const int64_t* sizes, size_t count, int64_t length, int64_t* rows);

}  // namespace stoker
