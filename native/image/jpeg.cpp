#include "jpeg.h"

#ifdef STOKER_JPEG
#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>

#include <jpeglib.h>

#include "header.h"
#include "huffman.h"

#define STRINGIFY(x) #x
#define TEXT_OF(x) STRINGIFY(x)

namespace stoker {

std::string jpeg_library() { return "libjpeg-turbo " TEXT_OF(LIBJPEG_TURBO_VERSION); }

// How libjpeg's entropy decoder begins, in every release from 6b to libjpeg-turbo 3. Its header is not
// installed everywhere.
struct EntropyMethods {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
};
constexpr bool kKnownEntropyMethods = LIBJPEG_TURBO_VERSION_NUMBER < 4000000;
// Before 2.0.6, skipping rows crashes where plain upsampling is merged with colour conversion.
constexpr bool kSkipsWhenMerged = LIBJPEG_TURBO_VERSION_NUMBER >= 2000006;

// libjpeg reports errors by longjmp, so nothing between `setjmp` and it may have a destructor.
struct JpegDecoder::State {
  jpeg_decompress_struct jpeg{};
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{};
  std::jmp_buf escape;
  int rows_needed = 0;  // of the stored image
  HuffmanDecoder huffman;
  bool irregular = false;  // whether `huffman` gave up on this file
  // For a libjpeg that has been changed inside, and for measuring what `huffman` gains.
  const bool own_huffman = kKnownEntropyMethods && !std::getenv("STOKER_LIBJPEG_HUFFMAN");

  static State& of(void* client) { return *static_cast<State*>(client); }

  State() {
    jpeg.err = jpeg_std_error(&errors);
    jpeg.client_data = this;
    errors.error_exit = [](j_common_ptr j) { std::longjmp(of(j->client_data).escape, 1); };
    errors.emit_message = [](j_common_ptr, int) {};
    progress.progress_monitor = [](j_common_ptr j) { of(j->client_data).end_scan_early(); };
  }
  ~State() { jpeg_destroy_decompress(&jpeg); }

  void open(Bytes file) {
    // A fresh object each time: libjpeg keeps tables, and would lend them to a file that lacks its own.
    jpeg_destroy_decompress(&jpeg);
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, file.data, file.size);
    jpeg_read_header(&jpeg, TRUE);
    if (jpeg_has_multiple_scans(&jpeg)) jpeg.progress = &progress;
  }

  // A file with several scans is read whole before any row comes out. Once a scan is past the crop, and the
  // rows that smoothing and upsampling look at, show libjpeg its end: it then passes over the rest.
  void end_scan_early() {
    int rows_per_step = jpeg.max_v_samp_factor * DCTSIZE;
    if (jpeg.restart_interval || jpeg.unread_marker ||
        int(jpeg.input_iMCU_row) != rows_needed / rows_per_step + 4)
      return;
    const uint8_t* end = jpeg.src->next_input_byte + jpeg.src->bytes_in_buffer;
    jpeg.src->next_input_byte = end_of_scan(jpeg.src->next_input_byte, end);
    jpeg.src->bytes_in_buffer = end - jpeg.src->next_input_byte;
  }

  // `rect` is in the pixels that libjpeg will make. False where libjpeg keeps its own decoder.
  bool take_over_huffman(Rect rect, int shrink) {
    bool grey = jpeg.num_components == 1;
    int across = grey ? 1 : jpeg.max_h_samp_factor, down = grey ? 1 : jpeg.max_v_samp_factor;
    int mcu_width = across * DCTSIZE / shrink, mcu_height = down * DCTSIZE / shrink;
    int context = down > 1 ? down : 0;  // upsampling blends in the rows on either side
    int top = std::max(rect.top - context, 0) / mcu_height, left = rect.left / mcu_width;
    int bottom = (rect.top + rect.height - 1 + context) / mcu_height,
        right = (rect.left + rect.width - 1) / mcu_width;
    if (!huffman.start(jpeg, {top, left, bottom - top + 1, right - left + 1}, shrink)) return false;
    reinterpret_cast<EntropyMethods*>(jpeg.entropy)->decode_mcu = [](j_decompress_ptr j,
                                                                     JBLOCKROW* blocks) -> boolean {
      State& state = of(j->client_data);
      if (state.huffman.decode(blocks)) return TRUE;
      state.irregular = true;
      std::longjmp(state.escape, 1);
    };
    return true;
  }

  bool read(Bytes file, Size stored, int shrink, Rect rect, ScanIndex& index, Scratch& memory, Pixels& pixels) {
    open(file);
    if (int(jpeg.image_height) != stored.height || int(jpeg.image_width) != stored.width) return false;
    jpeg.scale_num = 1;
    jpeg.scale_denom = shrink;
    // On shrunken colour its blur would be magnified.
    jpeg.do_fancy_upsampling = shrink == 1 || !kSkipsWhenMerged;
    rows_needed = (rect.top + rect.height) * shrink;
    jpeg_start_decompress(&jpeg);
    jpeg.progress = nullptr;

    // Upsampling takes the edge of a crop for the edge of the image, so keep that edge out of sight.
    int margin = jpeg.max_h_samp_factor > 1 ? 3 * jpeg.max_h_samp_factor : 0;
    JDIMENSION left = std::max(rect.left - margin, 0);
    JDIMENSION width = std::min<JDIMENSION>(rect.left + rect.width + margin, jpeg.output_width) - left;
    jpeg_crop_scanline(&jpeg, &left, &width);
    bool taken_over = own_huffman && !irregular && !jpeg_has_multiple_scans(&jpeg) &&
                      take_over_huffman({rect.top, int(left), rect.height, int(width)}, shrink);
    if (taken_over) huffman.find_marks(file, index);

    int channels = jpeg.output_components;
    ptrdiff_t pitch = round_up(size_t(width) * channels, 32);
    // libjpeg-turbo writes aligned rows past the cache, and these are about to be read.
    constexpr int misalignment = 8;
    uint8_t* data = memory.reserve(pitch * rect.height + misalignment) + misalignment;
    if (rect.top) jpeg_skip_scanlines(&jpeg, rect.top);
    for (int done = 0; done < rect.height;) {
      JSAMPROW rows[16];
      int count = std::min(16, rect.height - done);
      for (int i = 0; i < count; ++i) rows[i] = data + (done + i) * pitch;
      int got = jpeg_read_scanlines(&jpeg, rows, count);
      if (!got) return false;
      done += got;
    }
    if (taken_over) huffman.keep_marks(index);
    pixels = {data + (rect.left - left) * channels, {rect.height, rect.width}, channels, pitch, channels, 1};
    return true;
  }
};

JpegDecoder::JpegDecoder() : state_(new State) {}

bool JpegDecoder::decode(Bytes file, Size stored, int shrink, Rect rect, ScanIndex& index, Scratch& memory,
                         Pixels& pixels) {
  state_->irregular = false;
  // Irregular data gets a second try with libjpeg's own decoder, which makes of it what Pillow's would.
  if (setjmp(state_->escape)) {
    if (!state_->irregular) return false;
    if (setjmp(state_->escape)) return false;
  }
  return state_->read(file, stored, shrink, rect, index, memory, pixels);
}

bool JpegDecoder::skim(Bytes file, int rows) {
  if (setjmp(state_->escape)) return false;
  jpeg_decompress_struct& jpeg = state_->jpeg;
  state_->open(file);
  jpeg.progress = nullptr;
  jpeg_start_decompress(&jpeg);
  // Skipping to the very end would decode nothing at all.
  jpeg_skip_scanlines(&jpeg, std::min<JDIMENSION>(rows, jpeg.output_height - 1));
  return true;
}

void JpegDecoder::trim() { jpeg_destroy_decompress(&state_->jpeg); }

#else
namespace stoker {

struct JpegDecoder::State {};
std::string jpeg_library() { return ""; }
JpegDecoder::JpegDecoder() = default;
bool JpegDecoder::decode(Bytes, Size, int, Rect, ScanIndex&, Scratch&, Pixels&) { return false; }
bool JpegDecoder::skim(Bytes, int) { return false; }
void JpegDecoder::trim() {}

#endif

JpegDecoder::~JpegDecoder() = default;

}  // namespace stoker
