// Intel's tile instructions, as the product uses them: 16 tokens times a panel, a group at a time.
// The tests put a model of them in this file's place.
#ifndef DLMENGINE_AMX
#define DLMENGINE_AMX

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace dlmengine::amx {

inline bool is_usable() {
  constexpr unsigned kTileAndInt8 = 3 << 24, kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kTileAndInt8) != kTileAndInt8) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// In assembly, since GCC's intrinsics do not tell it which memory they touch.

// Tiles 0 and 1 hold sums, 2 inputs, and 3 and 4 weights. Each has 16 rows of 64 bytes, all zero.
inline void start() {
  struct alignas(64) Config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config config{1, {}, {64, 64, 64, 64, 64}, {16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(config));
}

template <int Tile>
void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Unsigned, int Signed>
void add_products() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Unsigned), "i"(Signed));
}

inline void release() { asm volatile("tilerelease"); }

}  // namespace dlmengine::amx

#endif
