// Included once for each instruction set. The loops have no branches and no overlapping arrays, so that the
// compiler turns them into vector code. GCC's -fopt-info-vec lists the loops for which it did.

template <class T>
static inline T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
static inline T most(T a, T b) {
  return a > b ? a : b;
}
static inline int level(float value) { return int(least(most(value, 0.0f), 255.0f)); }

// ITU-R 601 luma, in the fixed point that Pillow uses.
static inline int grey(uint16_t r, uint16_t g, uint16_t b) {
  return (19595 * r + 38470 * g + 7471 * b + 0x8000) >> 16;
}

// The upper half of a product: one instruction for twice as many numbers as a vector holds floats.
static inline int16_t high_half(int16_t a, int16_t b) { return int16_t(a * b >> 16); }

// The same luma in 16 bits, which is a level off for about one pixel in 200.
static inline int16_t quick_grey(int16_t r, int16_t g, int16_t b) {
  auto part = [](int16_t level, uint16_t weight) { return uint16_t(uint32_t(uint16_t(level << 8)) * weight >> 16); };
  return int16_t(uint16_t(part(r, 19595) + part(g, 38470) + part(b, 7471) + 129) >> 8);
}

static inline int16_t clipped(int16_t value) { return least<int16_t>(most<int16_t>(value, 0), 255); }

// Returns `factor` times the difference of two levels, in eighths of a level. The factor lies within 8.
struct Times {
  int16_t factor;

  explicit Times(double value) : factor(int16_t(value * 4096 + (value < 0 ? -0.5 : 0.5))) {}
  int16_t operator()(int16_t difference) const { return high_half(int16_t(difference * 128), factor); }
};

// Both move a level away from `base` by a factor.
struct NarrowBlend {
  static constexpr float kMostFactor = 7.99f;
  Times times;
  int16_t bias;

  NarrowBlend(float factor, float share) : times(factor), bias(int16_t(8 * share)) {}
  int16_t operator()(int16_t base, int16_t value) const {
    return clipped(int16_t(base + (int16_t(times(int16_t(value - base)) + bias) >> 3)));
  }
};

struct WideBlend {
  float factor, bias;

  int16_t operator()(int16_t base, int16_t value) const {
    return int16_t(level(float(base) + bias + factor * float(value - base)));
  }
};

static inline bool is_narrow(float factor) { return most(factor, -factor) <= NarrowBlend::kMostFactor; }

static void look_up(uint8_t* __restrict levels, size_t n, const uint8_t* __restrict table) {
  size_t at = 0;
#ifdef SHUFFLES_64_BYTES
  using Vector = int8_t __attribute__((vector_size(64)));
  Vector quarters[4], v;
  std::memcpy(quarters, table, sizeof quarters);
  for (; at + sizeof v <= n; at += sizeof v) {
    std::memcpy(&v, levels + at, sizeof v);
    v = v < 0 ? __builtin_shuffle(quarters[2], quarters[3], v) : __builtin_shuffle(quarters[0], quarters[1], v);
    std::memcpy(levels + at, &v, sizeof v);
  }
#elif defined(SHUFFLES_16_BYTES)
  // A shuffle looks up 16 entries, and gives 0 for a negative index. So each row of the table is held as its
  // difference from the row before, and a level takes the rows of its half of the table up to its own.
  __m256i rows[16];
  for (int k = 0; k < 16; ++k)
    rows[k] = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table) + k));
  for (int k = 15; k > 0; --k)
    if (k != 8) rows[k] ^= rows[k - 1];
  for (; at + 32 <= n; at += 32) {
    auto* place = reinterpret_cast<__m256i*>(levels + at);
    __m256i low = _mm256_loadu_si256(place), high = low ^ _mm256_set1_epi8(-128), found{};
    for (int k = 0; k < 8; ++k) {
      found ^= _mm256_shuffle_epi8(rows[k], low) ^ _mm256_shuffle_epi8(rows[8 + k], high);
      low = _mm256_subs_epi8(low, _mm256_set1_epi8(16)), high = _mm256_subs_epi8(high, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256(place, found);
  }
#elif defined(__aarch64__)
  uint8x16x4_t quarters[4];
  std::memcpy(quarters, table, sizeof quarters);
  for (; at + 16 <= n; at += 16) {
    uint8x16_t index = vld1q_u8(levels + at), found = vqtbl4q_u8(quarters[0], index);
    for (int k = 1; k < 4; ++k) found = vqtbx4q_u8(found, quarters[k], index = vsubq_u8(index, vdupq_n_u8(64)));
    vst1q_u8(levels + at, found);
  }
#endif
  for (; at < n; ++at) levels[at] = table[levels[at]];
}

static void extremes(const uint8_t* levels, size_t n, uint8_t& lowest, uint8_t& highest) {
  uint8_t low = 255, high = 0;
  for (size_t i = 0; i < n; ++i) {
    low = least(low, levels[i]);
    high = most(high, levels[i]);
  }
  lowest = low;
  highest = high;
}

static uint64_t sum_of_grey(const uint8_t* r, const uint8_t* g, const uint8_t* b, size_t n) {
  constexpr size_t kPart = 1 << 20;  // whose sum fits 32 bits
  uint64_t total = 0;
  for (size_t at = 0; at < n; at += kPart) {
    uint32_t sum = 0;
    for (size_t i = at, end = least(at + kPart, n); i < end; ++i) sum += uint16_t(quick_grey(r[i], g[i], b[i]));
    total += sum;
  }
  return total;
}

// Replaces every pixel by what `change` makes of its three levels.
template <class Change>
static inline void for_each_pixel(uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue,
                                  size_t n, Change change) {
  for (size_t i = 0; i < n; ++i) {
    int16_t r = red[i], g = green[i], b = blue[i];
    change(r, g, b);
    red[i] = uint8_t(r), green[i] = uint8_t(g), blue[i] = uint8_t(b);
  }
}

template <class Change>
static inline void for_each_pixel(Rgb image, Change change) {
  for_each_pixel(image.red, image.red + image.n, image.red + 2 * image.n, image.n, change);
}

struct ToGrey {
  void operator()(int16_t& r, int16_t& g, int16_t& b) const { r = g = b = int16_t(grey(r, g, b)); }
};

template <class Blend>
struct Saturate {
  Blend blend;

  void operator()(int16_t& r, int16_t& g, int16_t& b) const {
    int16_t y = quick_grey(r, g, b);
    r = blend(y, r), g = blend(y, g), b = blend(y, b);
  }
};

static void saturate(Rgb image, float factor, float bias) {
  if (factor == 0)
    for_each_pixel(image, ToGrey{});
  else if (is_narrow(factor))
    for_each_pixel(image, Saturate<NarrowBlend>{{factor, bias}});
  else
    for_each_pixel(image, Saturate<WideBlend>{{factor, bias}});
}

// Hues are measured in sixths of the circle times the chroma, which spares a division, and in eighths of that.
struct TurnHue {
  Times turn, circle, loss;

  // Returns the level of a channel that is at its fullest where the hue is `peak`.
  static int16_t channel(int16_t value, int16_t sixth, int16_t hue, int16_t peak) {
    int16_t apart = most(int16_t(hue - peak), int16_t(peak - hue));
    apart = least(apart, int16_t(6 * sixth - apart));
    int16_t lack = least(most<int16_t>(int16_t(apart - sixth), 0), sixth);
    return int16_t(value - (int16_t(lack + 4) >> 3));
  }

  void operator()(int16_t& r, int16_t& g, int16_t& b) const {
    int16_t value = most(r, most(g, b)), chroma = int16_t(value - least(r, least(g, b)));
    int16_t sixth = int16_t(8 * chroma), whole = circle(chroma);
    int16_t if_red = int16_t(g - b), if_green = int16_t(2 * chroma + b - r), if_blue = int16_t(4 * chroma + r - g);
    if_red = int16_t(if_red + (if_red < 0 ? 6 * chroma : 0));
    int16_t hue = int16_t(8 * (r == value ? if_red : g == value ? if_green : if_blue) + turn(chroma));
    hue = int16_t(hue + (hue < 0 ? whole : 0));
    hue = int16_t(hue - (hue >= whole ? whole : 0) - loss(chroma));
    r = channel(value, sixth, hue, 0);
    g = channel(value, sixth, hue, int16_t(2 * sixth));
    b = channel(value, sixth, hue, int16_t(4 * sixth));
  }
};

// Pillow cuts a hue off to 255ths of the circle, which loses half of one on average, and wraps it at 256.
static void turn_hue(Rgb image, double share) {
  constexpr double unit = 6.0 / 255;
  for_each_pixel(image, TurnHue{Times(int(share * 255) * unit), Times(256 * unit), Times(unit / 2)});
}

static void turn_hue_exactly(Rgb image, double share) {
  for_each_pixel(image, TurnHue{Times(6 * share), Times(6), Times(0)});
}

template <class Blend>
static inline void sharpen_by(Blend blend, const uint8_t* __restrict in, ptrdiff_t step, size_t n,
                              uint8_t* __restrict out) {
  const uint8_t *above = in - step - 1, *beside = in - 1, *below = in + step - 1;
  for (size_t i = 0; i < n; ++i) {
    uint16_t sum = above[i] + above[i + 1] + above[i + 2] + beside[i] + 5 * in[i] + beside[i + 2] + below[i] +
                   below[i + 1] + below[i + 2] + 6;
    out[i] = uint8_t(blend(int16_t(uint16_t(sum / 13)), in[i]));
  }
}

static void sharpen(const uint8_t* in, ptrdiff_t step, size_t n, float factor, float bias, uint8_t* out) {
  if (is_narrow(factor))
    sharpen_by(NarrowBlend{factor, bias}, in, step, n, out);
  else
    sharpen_by(WideBlend{factor, bias}, in, step, n, out);
}

static void interpolate(const uint8_t* const* taps, const int16_t* weights, size_t n, uint8_t* __restrict out) {
  const uint8_t *a = taps[0], *b = taps[1], *c = taps[2], *d = taps[3];
  int16_t wa = weights[0], wb = weights[1], wc = weights[2], wd = weights[3];
  auto part = [](uint8_t value, int16_t weight) { return high_half(int16_t((value - 128) * 256), weight); };
  // The parts are in 64ths of a level, each cut off. Adding 3 keeps a flat area at its level.
  for (size_t i = 0; i < n; ++i) {
    auto sum = int16_t(part(a[i], wa) + part(b[i], wb) + part(c[i], wc) + part(d[i], wd) + 128 * 64 + 3);
    out[i] = uint8_t(clipped(sum >> 6));
  }
}

static void to_words(const uint8_t* r, const uint8_t* g, const uint8_t* b, size_t n, uint32_t* __restrict out) {
  for (size_t i = 0; i < n; ++i) out[i] = r[i] | g[i] << 8 | b[i] << 16;
}

static void from_words(const uint32_t* in, size_t n, uint8_t* __restrict out, size_t plane_size, int channels) {
  for (int c = 0; c < channels; ++c, out += plane_size)
    for (size_t i = 0; i < n; ++i) out[i] = uint8_t(in[i] >> 8 * c);
}

// A warp takes a run of pixels through three loops: it finds their taps, fetches them one pixel at a time, and
// blends them. The first and the last are vector code.
struct Sites {
  int32_t first[kRun];        // the word of a pixel's top left tap
  uint32_t x[kRun], y[kRun];  // how far it lies towards the next tap, of 2 to the 32
};

template <int taps>
static inline void locate(const WarpRow& row, int from, Sites& __restrict sites) {
  constexpr int64_t lead = int64_t(taps - 1) << 31;  // the first tap lies (taps - 1) / 2 pixels before a point
  int32_t pitch = row.size.width + 2 * kMargin;
  uint32_t width = row.size.width, height = row.size.height;
  uint64_t x = row.x + from * row.step_x, y = row.y + from * row.step_y;
  for (int i = 0; i < kRun; ++i, x += row.step_x, y += row.step_y) {
    bool inside = (uint32_t(x >> 32) < width) & (uint32_t(y >> 32) < height);
    uint32_t column = uint32_t((x - lead) >> 32) + kMargin, line = uint32_t((y - lead) >> 32) + kMargin + kFillRows;
    sites.first[i] = inside ? int32_t(line * pitch + column) : 0;
    sites.x[i] = uint32_t(x - lead);
    sites.y[i] = uint32_t(y - lead);
  }
}

template <int taps>
static inline void fetch(const WarpRow& row, const Sites& sites, uint32_t (*__restrict words)[kRun * taps]) {
  ptrdiff_t pitch = row.size.width + 2 * kMargin;
  for (int i = 0; i < kRun; ++i)
    for (int k = 0; k < taps; ++k)
      std::memcpy(&words[k][i * taps], row.words + sites.first[i] + k * pitch, taps * sizeof(uint32_t));
}

// Mixes two channels at once, which lie in the two halves of a word. `weight` is that of `b`, of 256.
static inline uint32_t mix(uint32_t a, uint32_t b, uint32_t weight, uint32_t bias) {
  return ((a << 8) + (b - a) * weight + bias) >> 8 & 0x00FF00FF;
}

static inline void blend_linear(const Sites& sites, const uint32_t (*words)[kRun * 2], uint32_t* __restrict out) {
  constexpr uint32_t outer = 0x00FF00FF, halves = 0x00800080;
  for (int i = 0; i < kRun; ++i) {
    uint32_t x = ((sites.x[i] >> 23) + 1) >> 1, y = ((sites.y[i] >> 23) + 1) >> 1;
    uint32_t a = words[0][2 * i], b = words[0][2 * i + 1], c = words[1][2 * i], d = words[1][2 * i + 1];
    // Pillow cuts the fraction off the result, so only the first of the two directions is rounded.
    uint32_t red_and_blue = mix(mix(a & outer, b & outer, x, halves), mix(c & outer, d & outer, x, halves), y, 0);
    uint32_t greens = mix((a >> 8 & 255) | (c << 8 & 0xFF0000), (b >> 8 & 255) | (d << 8 & 0xFF0000), x, halves);
    out[i] = red_and_blue | mix(greens & 255, greens >> 16, y, 0) << 8;
  }
}

// The cubic of Pillow's warps, which is sharper than that of its resizing.
struct Cubic {
  float w0, w1, w2, w3;

  explicit Cubic(uint32_t fraction) {
    float t = float(int32_t(fraction >> 8)) * 0x1p-24f, both = t * (1 - t);
    w3 = -both * t, w0 = -both - w3, w2 = t - w3, w1 = 1 - t - w0;
  }
  float of(float a, float b, float c, float d) const { return (w0 * a + w1 * b) + (w2 * c + w3 * d); }
  float of(const uint32_t* w, int shift) const {
    return of(float(int32_t(w[0] >> shift & 255)), float(int32_t(w[1] >> shift & 255)),
              float(int32_t(w[2] >> shift & 255)), float(int32_t(w[3] >> shift & 255)));
  }
};

static inline void blend_cubic(const Sites& sites, const uint32_t (*words)[kRun * 4], uint32_t* __restrict out) {
  float rows[4][3][kRun];
  for (int k = 0; k < 4; ++k)
    for (int i = 0; i < kRun; ++i)
      for (int c = 0; c < 3; ++c) rows[k][c][i] = Cubic(sites.x[i]).of(&words[k][4 * i], 8 * c);
  for (int i = 0; i < kRun; ++i) {
    uint32_t word = 0;
    // The small addition keeps a flat area at its level, whatever the weights' rounding errors.
    for (int c = 0; c < 3; ++c)
      word |= level(Cubic(sites.y[i]).of(rows[0][c][i], rows[1][c][i], rows[2][c][i], rows[3][c][i]) + 0.001f)
              << 8 * c;
    out[i] = word;
  }
}

// `out` has room for `n` rounded up to a whole run.
static void warp_row(WarpRow row, Filter filter, int n, uint32_t* out) {
  alignas(64) Sites sites;
  for (int from = 0; from < n; from += kRun, out += kRun) {
    if (filter == Filter::nearest) {
      locate<1>(row, from, sites);
      fetch<1>(row, sites, reinterpret_cast<uint32_t(*)[kRun]>(out));
    } else if (filter == Filter::bilinear) {
      alignas(64) uint32_t words[2][kRun * 2];
      locate<2>(row, from, sites);
      fetch<2>(row, sites, words);
      blend_linear(sites, words, out);
    } else {
      alignas(64) uint32_t words[4][kRun * 4];
      locate<4>(row, from, sites);
      fetch<4>(row, sites, words);
      blend_cubic(sites, words, out);
    }
  }
}

const EffectLoops effect_loops{look_up, extremes,    sum_of_grey, saturate,   turn_hue, turn_hue_exactly,
                               sharpen, interpolate, to_words,    from_words, warp_row};
