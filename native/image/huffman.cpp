#ifdef STOKER_JPEG
#include "huffman.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace stoker {
namespace {

using Entry = HuffmanTable::Entry;
constexpr unsigned kLast = DCTSIZE2 - 1;

struct Zigzag {
  uint8_t order[3 * DCTSIZE2]{};

  constexpr Zigzag() {
    int k = 0;
    for (int diagonal = 0; diagonal < 15; ++diagonal)
      for (int i = 0; i <= diagonal; ++i) {
        int row = diagonal % 2 ? i : diagonal - i, column = diagonal - row;
        if (row < 8 && column < 8) order[k++] = uint8_t(8 * row + column);
      }
    // An end of block writes its zero to the last coefficient. So does a run that overshoots, as in libjpeg.
    while (k < 3 * DCTSIZE2) order[k++] = kLast;
  }
};
constexpr Zigzag zigzag;

// A value whose first bit is 0 is negative, and stored as the complement of its magnitude.
ALWAYS_INLINE int signed_value(unsigned bits, unsigned mask) {
  int value = int(bits & mask), negative = (2 * value - int(mask)) >> 31;
  return value - (int(mask) & negative);
}

// The next bits, at the top of `window`. A refill has no branch, and leaves at least 56 of them.
struct Reader {
  const uint8_t* at;
  uint64_t window = 0;
  uint64_t count = 0;

  ALWAYS_INLINE void refill() {
    uint64_t word;
    std::memcpy(&word, at, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    window |= word >> count;
    at += (count ^ 63) / 8;
    count |= 56;
  }
  ALWAYS_INLINE void drop(unsigned bits) {
    window <<= bits;
    count -= bits;
  }
  ALWAYS_INLINE Entry look_up(const HuffmanTable& table) const {
    return table.entries[window >> (64 - HuffmanTable::kLookup)];
  }
  ALWAYS_INLINE int last_value(Entry entry) const {
    return signed_value(unsigned(window >> (-entry.word & 63)), entry.mask());
  }
};

// Takes an entry, and looks up the next. That comes before the stores, since all that follows waits for it.
template <bool kStore>
ALWAYS_INLINE Entry take_entry(Reader& in, const HuffmanTable& table, Entry entry, size_t& k, JCOEF* block) {
  int value = in.last_value(entry);
  size_t first = zigzag.order[k + entry.first_advance()];
  k += entry.advance();
  size_t last = zigzag.order[k];
  in.drop(entry.bits());
  Entry next = in.look_up(table);
  if (kStore) {
    block[first] = entry.first_value();
    block[last] = JCOEF(value);
  }
  return next;
}

// An entry has at most kLookup + 10 bits, so a refill covers two and the look-up after them.
template <bool kStore>
ALWAYS_INLINE bool take_ac(Reader& in, const HuffmanTable& table, JCOEF* block) {
  static_assert(3 * HuffmanTable::kLookup + 20 <= 56);
  size_t k = 0;
  Entry entry = in.look_up(table);
  while (true) {
    in.refill();
    if (__builtin_expect(k + entry.advance() < kLast, 1)) {
      entry = take_entry<kStore>(in, table, entry, k, block);
      if (__builtin_expect(k + entry.advance() < kLast, 1)) {
        entry = take_entry<kStore>(in, table, entry, k, block);
        continue;
      }
    }
    if (__builtin_expect(entry.advance() == HuffmanTable::kLongCode, 0)) {
      in.refill();
      entry = table.search(in.window);
      if (!entry.bits()) return false;
      entry = take_entry<kStore>(in, table, entry, k, block);
      if (k < kLast) continue;
    } else if (__builtin_expect(k + entry.first_advance() >= kLast && entry.first_bits(), 0)) {
      // The first symbol fills the block, so what looked like a second belongs to the next one.
      if (kStore) block[kLast] = entry.first_value();
      in.drop(entry.first_bits());
    } else {
      take_entry<kStore>(in, table, entry, k, block);
    }
    return true;
  }
}

}  // namespace

Entry HuffmanTable::entry_of(int symbol, int length) const {
  int size = dc_ ? symbol : symbol & 15, run = dc_ ? 0 : symbol >> 4;
  // No 8-bit image needs more.
  if (size > (dc_ ? 11 : 10)) return {};
  int advance = dc_ || size || run == 15 ? run + 1 : kEndOfBlock;
  return Entry::of(length + size, advance, (1 << size) - 1);
}

bool HuffmanTable::build(const JHUFF_TBL& source, bool dc) {
  int total = 0;
  for (int length = 1; length <= 16; ++length) total += source.bits[length];
  if (total > 256) return false;
  if (built_ && !std::memcmp(source.bits + 1, source_.bits + 1, 16) &&
      !std::memcmp(source.huffval, source_.huffval, total))
    return true;
  source_ = source;
  dc_ = dc;
  built_ = false;
  Entry* next = entries;
  for (int length = 1, code = 0, place = 0; length <= 16; ++length, code *= 2) {
    offsets_[length] = place - code;
    limits_[length] = code += source.bits[length];
    if (code > 1 << length) return false;
    for (int i = 0; i < source.bits[length]; ++i, ++place)
      if (length <= kLookup)
        next = std::fill_n(next, 1 << (kLookup - length), entry_of(source.huffval[place], length));
  }
  std::fill(next, std::end(entries), Entry{});
  if (!dc) pair_up();
  return built_ = true;
}

void HuffmanTable::pair_up() {
  Entry singles[1 << kLookup];
  std::copy(std::begin(entries), std::end(entries), singles);
  for (unsigned index = 0; index < 1 << kLookup; ++index) {
    Entry first = singles[index];
    if (first.advance() >= kEndOfBlock || first.bits() >= kLookup) continue;
    Entry second = singles[index << first.bits() & ((1 << kLookup) - 1)];
    int code_length = second.bits() - __builtin_ctz(second.mask() + 1);
    if (second.advance() == kLongCode || first.bits() + code_length > kLookup) continue;
    int value = signed_value(index >> (kLookup - first.bits()), first.mask());
    entries[index] = Entry::of(first, value, second);
  }
}

Entry HuffmanTable::search(uint64_t window) const {
  // A short code comes here only if its symbol is one that `entry_of` refuses.
  if (int32_t(window >> (64 - kLookup)) < limits_[kLookup]) return {};
  int length = kLookup + 1;
  for (int shorter = kLookup + 1; shorter <= 16; ++shorter)
    length += int32_t(window >> (64 - shorter)) >= limits_[shorter];
  if (length > 16) return {};
  return entry_of(source_.huffval[int32_t(window >> (64 - length)) + offsets_[length]], length);
}

bool HuffmanDecoder::start(const jpeg_decompress_struct& jpeg, Rect wanted, int shrink) {
  block_count_ = jpeg.blocks_in_MCU;
  // At an eighth of the size a block is one pixel, unless it is of a component that would be upsampled.
  auto is_one_pixel = [&](const jpeg_component_info& component) {
    return shrink == 8 && (component.h_samp_factor == jpeg.max_h_samp_factor ||
                           component.v_samp_factor == jpeg.max_v_samp_factor);
  };
  for (int b = 0; b < block_count_; ++b) {
    const jpeg_component_info& component = *jpeg.cur_comp_info[jpeg.MCU_membership[b]];
    int dc = component.dc_tbl_no, ac = component.ac_tbl_no;
    if (!dc_[dc].build(*jpeg.dc_huff_tbl_ptrs[dc], true) || !ac_[ac].build(*jpeg.ac_huff_tbl_ptrs[ac], false))
      return false;
    blocks_[b] = {&dc_[dc], &ac_[ac], jpeg.MCU_membership[b], is_one_pixel(component)};
  }
  wanted_ = wanted;
  rows_ = jpeg.MCU_rows_in_scan;
  columns_ = jpeg.MCUs_per_row;
  key_.reset();
  row_ = column_ = restarts_ = 0;
  interval_ = jpeg.restart_interval;
  next_ = jpeg.src->next_input_byte;
  end_ = next_ + jpeg.src->bytes_in_buffer;
  begin_interval();
  return true;
}

void HuffmanDecoder::begin_interval() {
  std::fill_n(predictions_, MAX_COMPS_IN_SCAN, 0);
  filled_ = position_ = dropped_ = 0;
  at_marker_ = false;
  left_in_interval_ = interval_;
  interval_wanted_ = !interval_ || interval_has_wanted();
}

bool HuffmanDecoder::interval_has_wanted() const {
  int row = std::max(row_ + (column_ >= wanted_.left + wanted_.width), wanted_.top);
  int column = row == row_ ? std::max(column_, wanted_.left) : wanted_.left;
  return (row - row_) * columns_ + column - column_ < interval_;
}

void HuffmanDecoder::find_marks(Bytes file, ScanIndex& index) {
  int64_t skipped = int64_t(wanted_.top + wanted_.height) * columns_ - int64_t(wanted_.height) * wanted_.width;
  if (interval_ || skipped * block_count_ < kFewestSkippedBlocks) return;
  int interval = kBlocksBetweenMarks / block_count_;
  if (!(key_ = index.find(file, rows_ * columns_ / interval + 1, marks_))) return;
  found_marks_ = marks_.size();
  interval_ = interval;
}

void HuffmanDecoder::keep_marks(ScanIndex& index) const {
  if (key_ && marks_.size() > found_marks_) index.extend(*key_, marks_);
}

// Begins an interval between two marks. It is skipped if it has no wanted MCU and the next mark is known.
bool HuffmanDecoder::pass_mark() {
  size_t number = (row_ * columns_ + column_) / interval_;
  bool has_skipped = !interval_wanted_;
  left_in_interval_ = interval_;
  interval_wanted_ = number + 1 >= marks_.size() || interval_has_wanted();
  if (number == marks_.size()) {
    size_t position = 8 * dropped_ + position_;
    int first = predictions_[0], second = predictions_[1], third = predictions_[2];
    Mark mark{position, first, second, third};
    // The marks end where one does not fit, as in a damaged or a huge file.
    if (mark.position == position && mark.first == first && mark.second == second && mark.third == third)
      marks_.push_back(mark);
  } else if (has_skipped && interval_wanted_) {
    Mark mark = marks_[number];
    while (mark.position > 8 * (dropped_ + filled_)) {
      if (at_marker_) return false;
      position_ = 8 * filled_;
      unstuff();
    }
    if (mark.position < 8 * dropped_) return false;
    position_ = mark.position - 8 * dropped_;
    predictions_[0] = mark.first;
    predictions_[1] = mark.second;
    predictions_[2] = mark.third;
  }
  return true;
}

bool HuffmanDecoder::restart() {
  do {
    next_ = static_cast<const uint8_t*>(std::memchr(next_, 0xFF, end_ - next_));
    if (!next_ || ++next_ == end_) return false;
  } while (*next_ == 0 || *next_ == 0xFF);
  if (*next_++ != JPEG_RST0 + restarts_++ % 8) return false;
  begin_interval();
  return true;
}

void HuffmanDecoder::unstuff() {
  size_t done = position_ / 8;
  std::memmove(data_, data_ + done, filled_ -= done);
  position_ %= 8;
  dropped_ += done;
  while (filled_ < kWindowBytes && !at_marker_) {
    size_t room = std::min<size_t>(kWindowBytes - filled_, end_ - next_);
    auto* found = static_cast<const uint8_t*>(std::memchr(next_, 0xFF, room));
    size_t run = found ? found - next_ : room;
    std::memcpy(data_ + filled_, next_, run);
    filled_ += run;
    next_ += run;
    at_marker_ = end_ - next_ < 2 || (found && found[1]);
    if (found && !at_marker_) {
      data_[filled_++] = 0xFF;
      next_ += 2;
    }
  }
}

ALWAYS_INLINE bool HuffmanDecoder::take(JBLOCKROW* blocks) {
  Reader in{data_ + position_ / 8};
  in.refill();
  in.drop(position_ % 8);
  for (int b = 0; b < block_count_; ++b) {
    const Block& block = blocks_[b];
    Entry entry = in.look_up(*block.dc);
    in.refill();
    if (__builtin_expect(!entry.bits(), 0) && !(entry = block.dc->search(in.window)).bits()) return false;
    unsigned dc = predictions_[block.component] += in.last_value(entry);
    in.drop(entry.bits());
    if (blocks) blocks[b][0][0] = JCOEF(dc);
    if (!(blocks && !block.only_dc ? take_ac<true>(in, *block.ac, blocks[b][0])
                                   : take_ac<false>(in, *block.ac, nullptr)))
      return false;
  }
  position_ = 8 * (in.at - data_) - in.count;
  return position_ <= 8 * filled_;
}

#ifdef __x86_64__
static const bool has_bmi2 = (__builtin_cpu_init(), __builtin_cpu_supports("bmi2"));
__attribute__((target("bmi2")))
#else
static const bool has_bmi2 = false;
#endif
bool HuffmanDecoder::take_with_bmi2(JBLOCKROW* blocks) {
  return take(blocks);
}

bool HuffmanDecoder::decode(JBLOCKROW* blocks) {
  if (row_ >= wanted_.top + wanted_.height) return true;
  if (interval_ && !left_in_interval_ && !(key_ ? pass_mark() : restart())) return false;
  left_in_interval_ -= interval_ != 0;
  bool wanted = row_ >= wanted_.top && column_ >= wanted_.left && column_ < wanted_.left + wanted_.width;
  if (++column_ == columns_) {
    column_ = 0;
    ++row_;
  }
  if (!interval_wanted_) return true;
  if (!at_marker_ && filled_ - position_ / 8 < kMostMcuBytes) unstuff();
  if (!wanted) blocks = nullptr;
  return has_bmi2 ? take_with_bmi2(blocks) : take(blocks);
}

}  // namespace stoker
#endif
