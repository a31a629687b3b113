// Whisper's log-mel spectrogram. `stoker.audio.steps` has the same in NumPy.
//
// A library transforms one frame after another, and each stage goes through memory. Here every number is a
// vector with a lane for each of 8 frames, and 8 more are the imaginary parts, so 16 stay in the cache throughout.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "../without_gil.h"

namespace py = pybind11;

namespace {

using Floats = py::array_t<float, py::array::c_style>;
constexpr int kLanes = 8;
using Lanes = float __attribute__((vector_size(4 * kLanes)));

struct alignas(32) Complex {
  Lanes re, im;
};
struct Root {
  float re, im;
};

#define INLINE [[gnu::always_inline]] inline
INLINE Complex operator+(const Complex& a, const Complex& b) { return {a.re + b.re, a.im + b.im}; }
INLINE Complex operator-(const Complex& a, const Complex& b) { return {a.re - b.re, a.im - b.im}; }
INLINE Complex operator*(const Complex& a, float b) { return {a.re * b, a.im * b}; }
INLINE Complex times_i(const Complex& a) { return {-a.im, a.re}; }

// One stage of Stockham's transform. `stride` is the product of the earlier radices, and `roots[k]` is
// exp(-2 pi i k / size).
template <int Radix>
INLINE void stage(const Complex* in, Complex* out, const Root* roots, int size, int stride) {
  const int part = size / Radix;
  for (int group = 0; group < part; group += stride)
    for (int at = 0; at < stride; ++at) {
      Complex x[Radix], y[Radix];
      for (int k = 0; k < Radix; ++k) x[k] = in[group + at + k * part];
      if constexpr (Radix == 2) {
        y[0] = x[0] + x[1], y[1] = x[0] - x[1];
      } else if constexpr (Radix == 4) {
        Complex a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = times_i(x[1] - x[3]);
        y[0] = a + c, y[1] = b - d, y[2] = a - c, y[3] = b + d;
      } else {
        y[0] = x[0];
        for (int k = 1; 2 * k < Radix; ++k) {
          Complex even = x[0], odd{};
          for (int j = 1; 2 * j < Radix; ++j) {
            Root root = roots[j * k % Radix * part];
            even = even + (x[j] + x[Radix - j]) * root.re, odd = odd + (x[j] - x[Radix - j]) * root.im;
          }
          y[0] = y[0] + (x[k] + x[Radix - k]), y[k] = even + times_i(odd), y[Radix - k] = even - times_i(odd);
        }
      }
      Complex* to = out + group * Radix + at;
      to[0] = y[0];
      for (int k = 1; k < Radix; ++k) to[k * stride] = y[k] * roots[k * group].re + times_i(y[k]) * roots[k * group].im;
    }
}

struct Job {
  const float *samples, *window, *weights;
  float* out;
  int64_t length, frames;
  int size, hop, mels;
};

// Frames are centred on their samples, and the sound is mirrored at its ends.
float mirrored(const Job& job, int64_t at) {
  int64_t period = std::max<int64_t>(2 * job.length - 2, 1);
  at = std::abs(at) % period;
  return job.samples[at < job.length ? at : period - at];
}

// The natural logarithm of a positive number, in a form that the compiler vectorises. It is right to 1e-7.
INLINE float logarithm(float x) {
  int32_t bits;
  std::memcpy(&bits, &x, 4);
  int32_t exponent = (bits - 0x3f3504f3) >> 23;  // leaves x between the roots of 1/2 and of 2
  bits -= exponent * (1 << 23);
  std::memcpy(&x, &bits, 4);
  float s = (x - 1) / (x + 1), z = s * s;
  return float(exponent) * float(M_LN2) + s * (2 + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7))));
}

#if defined(__x86_64__) && defined(__GLIBC__)
[[gnu::target_clones("avx2", "default")]]
#endif
void log_mel_of(const Job& job) {
  const int size = job.size, bins = size / 2 + 1;
  std::vector<Root> roots(size);
  for (int k = 0; k < size; ++k) roots[k] = {float(std::cos(2 * M_PI * k / size)), float(-std::sin(2 * M_PI * k / size))};
  std::vector<std::pair<int, int>> covered(job.mels, {bins, 0});
  for (int mel = 0; mel < job.mels; ++mel)
    for (int bin = 0; bin < bins; ++bin)
      if (job.weights[mel * bins + bin]) covered[mel] = {std::min(covered[mel].first, bin), bin + 1};

  std::vector<Complex> memory(2 * size);
  Lanes loudest{};
  for (int64_t first = 0; first < job.frames; first += 2 * kLanes) {
    Complex *in = memory.data(), *out = in + size;
    const int64_t start = first * job.hop - size / 2, hop = job.hop;
    const bool inside = start >= 0 && start + (2 * kLanes - 1) * hop + size <= job.length && first + 2 * kLanes <= job.frames;
    for (int k = 0; k < size; ++k) {
      float column[2 * kLanes];
      if (inside)
        for (int lane = 0; lane < 2 * kLanes; ++lane) column[lane] = job.samples[start + k + lane * hop];
      else
        for (int lane = 0; lane < 2 * kLanes; ++lane)
          column[lane] = first + lane < job.frames ? mirrored(job, start + k + lane * hop) : 0;
      std::memcpy(in + k, column, sizeof column);
    }
    for (int k = 0; k < size; ++k) in[k] = in[k] * job.window[k];

    for (int stride = 1; stride < size; std::swap(in, out)) {
      int left = size / stride;
      if (left % 4 == 0) stage<4>(in, out, roots.data(), size, stride), stride *= 4;
      else if (left % 2 == 0) stage<2>(in, out, roots.data(), size, stride), stride *= 2;
      else if (left % 3 == 0) stage<3>(in, out, roots.data(), size, stride), stride *= 3;
      else stage<5>(in, out, roots.data(), size, stride), stride *= 5;
    }
    // A real frame's spectrum is symmetric, which tells the two halves of the frames apart again.
    for (int bin = 0; bin < bins; ++bin) {
      Complex sum = in[bin] + in[bin ? size - bin : 0], difference = in[bin] - in[bin ? size - bin : 0];
      out[bin] = Complex{sum.re * sum.re + difference.im * difference.im,
                         sum.im * sum.im + difference.re * difference.re} * 0.25f;
    }
    for (int mel = 0; mel < job.mels; ++mel) {
      Complex power{};
      for (int bin = covered[mel].first; bin < covered[mel].second; ++bin)
        power = power + out[bin] * job.weights[mel * bins + bin];
      loudest = loudest < power.re ? power.re : loudest, loudest = loudest < power.im ? power.im : loudest;
      std::memcpy(job.out + mel * job.frames + first, &power, 4 * std::min<int64_t>(2 * kLanes, job.frames - first));
    }
  }
  float least = 1e-10f, *levels = job.out;
  for (int lane = 0; lane < kLanes; ++lane) least = std::max(least, loudest[lane] * 1e-8f);
  for (int64_t at = 0, count = job.mels * job.frames; at < count; ++at)
    levels[at] = logarithm(std::max(levels[at], least)) * float(M_LOG10E / 4) + 1 + 0 * levels[at];  // NaN stays
}

// Returns false, and does nothing, where the window's length has a prime factor above 5.
bool log_mel(const Floats& samples, const Floats& window, int hop, const Floats& weights, Floats out) {
  int size = int(window.size()), rest = size;
  if (!samples.size() || size < 2 || hop < 1 || weights.ndim() != 2 || weights.shape(1) != size / 2 + 1 ||
      out.ndim() != 2 || out.shape(0) != weights.shape(0))
    throw py::value_error("log_mel needs samples, and a row of weights and of `out` for each mel");
  for (int prime : {2, 3, 5})
    while (rest % prime == 0) rest /= prime;
  Job job{samples.data(), window.data(), weights.data(), out.mutable_data(), samples.size(), out.shape(1),
          size, hop, int(out.shape(0))};
  if (rest == 1) stoker::without_gil([&] { log_mel_of(job); });
  return rest == 1;
}

}  // namespace

PYBIND11_MODULE(_mel, module) {
  module.def("log_mel", &log_mel, py::arg("samples"), py::arg("window"), py::arg("hop"), py::arg("weights"),
             py::arg("out").noconvert());
}
