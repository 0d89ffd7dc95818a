// Compiling one body of code for several instruction sets.
//
// Include library headers before BEGIN_TARGET, so that no shared inline function uses AVX.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PRAGMA(text) _Pragma(#text)
// Unrolled early, a tile's sums stay in registers rather than on the stack.
#define UNROLLED PRAGMA(GCC unroll 12)
#define ROLLED PRAGMA(GCC unroll 1)
#ifdef __clang__
#define BEGIN_TARGET(isa) \
  PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(isa) PRAGMA(GCC push_options) PRAGMA(GCC target(isa))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
