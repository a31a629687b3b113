// Huffman decoding for baseline JPEG, where most of a photo's time goes.
//
// libjpeg-turbo's own decoder branches several times on every symbol, and the processor cannot guess those
// branches. This one takes two symbols at a time and branches only at the end of a block. For blocks outside
// the crop it finds the length alone, and it jumps over intervals that miss the crop: those between restart
// markers, or between the marks that an earlier decoding has left in a ScanIndex.
#pragma once

#include <cstdio>

#include <jpeglib.h>

#include "pixels.h"
#include "scan_index.h"

namespace stoker {

class HuffmanTable {
 public:
  static constexpr int kLookup = 10;
  static constexpr int kEndOfBlock = 64, kLongCode = 255;

  // What kLookup bits stand for: a symbol, whose value may reach past them, and perhaps a whole one before
  // it. It is one word, so that it takes one load and one register.
  struct Entry {
    uint64_t word = kLongCode << 8;

    unsigned bits() const { return word & 63; }              // of both, with their values
    unsigned advance() const { return uint8_t(word >> 8); }  // of both, in zigzag order; or kLongCode
    unsigned mask() const { return uint32_t(word) >> 16; }   // of the last value, which ends `bits`
    int16_t first_value() const { return int16_t(word >> 32); }
    unsigned first_bits() const { return uint8_t(word >> 48); }  // 0 where there is no first symbol
    unsigned first_advance() const { return unsigned(word >> 56); }

    static Entry of(uint64_t bits, uint64_t advance, uint64_t mask) {
      return {bits | advance << 8 | mask << 16 | advance << 56};
    }
    static Entry of(Entry first, int value, Entry last) {
      return {uint32_t(last.word + uint16_t(first.word)) | uint64_t(uint16_t(value)) << 32 |
              uint64_t(first.bits()) << 48 | uint64_t(first.advance()) << 56};
    }
  };

  // Keeps what it has if the table is the same, as it is in all files from most encoders.
  bool build(const JHUFF_TBL& source, bool dc);
  // For a code longer than kLookup. `bits` is 0 where there is no such code.
  Entry search(uint64_t window) const;

  Entry entries[1 << kLookup];

 private:
  Entry entry_of(int symbol, int length) const;
  void pair_up();

  JHUFF_TBL source_{};
  bool dc_ = false, built_ = false;
  int32_t limits_[17], offsets_[17];  // by length: one past its last code; from a code to its symbol's place
};

class HuffmanDecoder {
 public:
  // Call after jpeg_start_decompress. Only the MCUs in `wanted` get their coefficients.
  bool start(const jpeg_decompress_struct& jpeg, Rect wanted, int shrink);
  // Call after `start`, to use and extend the file's marks. It does nothing where they would not pay.
  void find_marks(Bytes file, ScanIndex& index);
  // Call after the last MCU that is wanted.
  void keep_marks(ScanIndex& index) const;
  // Takes the next MCU into zeroed `blocks`. False where the data is irregular in any way.
  bool decode(JBLOCKROW* blocks);

 private:
  struct Block {
    const HuffmanTable *dc, *ac;
    int component;
    bool only_dc;
  };

  // A block has at most 64 symbols of at most 31 bits, and the reader looks 16 bytes ahead.
  static constexpr size_t kMostMcuBytes = D_MAX_BLOCKS_IN_MCU * 248 + 32;
  static constexpr size_t kWindowBytes = 16 << 10;

  // Closer marks take more memory, and further ones leave more blocks to pass through before the crop.
  static constexpr int kBlocksBetweenMarks = 36;
  // Skipping fewer blocks than this saves less time than the look-up takes.
  static constexpr int kFewestSkippedBlocks = 256;

  bool interval_has_wanted() const;
  bool pass_mark();
  bool restart();
  void begin_interval();
  void unstuff();
  bool take(JBLOCKROW* blocks);
  bool take_with_bmi2(JBLOCKROW* blocks);

  HuffmanTable dc_[NUM_HUFF_TBLS], ac_[NUM_HUFF_TBLS];
  Block blocks_[D_MAX_BLOCKS_IN_MCU];
  int block_count_ = 0;
  unsigned predictions_[MAX_COMPS_IN_SCAN];
  Rect wanted_{};
  int rows_ = 0, columns_ = 0, row_ = 0, column_ = 0;
  int interval_ = 0, left_in_interval_ = 0, restarts_ = 0;
  bool interval_wanted_ = true, at_marker_ = false;

  std::optional<uint64_t> key_;  // of the file, where it has marks
  std::vector<Mark> marks_;      // one at the start of each interval, as far as they are known
  size_t found_marks_ = 0;

  const uint8_t *next_ = nullptr, *end_ = nullptr;   // in the file
  uint8_t data_[kWindowBytes + kMostMcuBytes] = {};  // some of the interval, without its stuffed zeros
  size_t filled_ = 0, position_ = 0;                 // in bytes; in bits
  size_t dropped_ = 0;                               // the bytes of the scan that came before `data_`
};

}  // namespace stoker
