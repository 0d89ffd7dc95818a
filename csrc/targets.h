// Compiling one body of code for several instruction sets.
//
// Include library headers before BEGIN_TARGET, so that no shared inline function uses AVX.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

// Whether the compiler knows AVX-VNNI and AMX.
#if __GNUC__ >= 11 || __clang_major__ >= 19
#define HAS_NEW_X86
#endif
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

inline bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

#define PRAGMA(text) _Pragma(#text)
// Unrolled early, a tile's sums stay in registers rather than on the stack.
#define UNROLLED PRAGMA(GCC unroll 16)
#define ROLLED PRAGMA(GCC unroll 1)
#ifdef __clang__
#define BEGIN_TARGET(isa) \
  PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(isa) PRAGMA(GCC push_options) PRAGMA(GCC target(isa))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
