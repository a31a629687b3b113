#include "effect_loops.h"

#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Everything else is included above, so that no function that other files share gets wider instructions.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(name) PRAGMA(GCC push_options) PRAGMA(GCC target(name))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace stoker::baseline {
#include "effect_loops.inc"
}

#if defined(__x86_64__) && defined(__GNUC__)
BEGIN_TARGET("avx2")
namespace stoker::avx2 {
#define SHUFFLES_16_BYTES
#include "effect_loops.inc"
}
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi")
namespace stoker::avx512 {
#ifndef __clang__
#define SHUFFLES_64_BYTES
#endif
#include "effect_loops.inc"
}  // namespace stoker::avx512
END_TARGET
#endif
