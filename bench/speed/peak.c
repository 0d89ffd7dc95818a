// One core's limits, for test_hardware_limits.py, which builds this for the machine it runs on.
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// Enough independent sums to hide the latency of a multiply-add, and few enough for 16 registers.
#define SUMS 12

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));

// Volatile, so that the compiler neither knows the operands nor drops the results.
static volatile float half = 0.5f;
static _Thread_local volatile Vec result;

// Returns the floating-point operations done.
double multiply_add(int64_t rounds) {
  const Vec factor = (Vec){0} + half;
  Vec sum[SUMS];
  for (int i = 0; i < SUMS; ++i) sum[i] = factor + half * i;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; ++i) sum[i] = sum[i] * factor + factor;
  }
#pragma GCC unroll 12
  for (int i = 0; i < SUMS; ++i) result = sum[i];
  return 2.0 * LANES * SUMS * rounds;
}

// The same for products of bytes, by AVX-512 VNNI. Returns 0 on a CPU without it.
double multiply_bytes(int64_t rounds) {
#ifdef __AVX512VNNI__
  const Vec factor = (Vec){0} + half;
  Vec sum[SUMS];
#pragma GCC unroll 12
  for (int i = 0; i < SUMS; ++i) sum[i] = factor + half * i;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; ++i) __asm__("vpdpbusd %1, %1, %0" : "+v"(sum[i]) : "v"(factor));
  }
#pragma GCC unroll 12
  for (int i = 0; i < SUMS; ++i) result = sum[i];
  return 2.0 * 4 * LANES * SUMS * rounds;
#else
  return 0;
#endif
}

// Reads four streams at once, which keeps more loads in flight than one. Returns the bytes read.
double read_all(const Vec* memory, int64_t bytes) {
  const int64_t n = bytes / sizeof(Vec) / 4;
  Vec sum = {0};
  for (int64_t i = 0; i < n; ++i) {
    sum += (memory[i] + memory[n + i]) + (memory[2 * n + i] + memory[3 * n + i]);
  }
  result = sum;
  return 4.0 * n * sizeof(Vec);
}
