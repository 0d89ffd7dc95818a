// Takes the place of csrc/matmul/cpu/amx.h, so that the code around Intel's tile instructions runs
// on any CPU with AVX-512 VNNI.
#define DLMENGINE_AMX

#include <cstdint>
#include <cstring>

namespace dlmengine::amx {

inline uint8_t tiles[5][16][64];

inline bool is_usable() { return true; }
inline void start() { std::memset(tiles, 0, sizeof tiles); }
inline void release() { std::memset(tiles, 0x55, sizeof tiles); }

template <int Tile>
void load(const void* from, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy(tiles[Tile][i], (const char*)from + i * stride, 64);
}

template <int Tile>
void store(void* to, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy((char*)to + i * stride, tiles[Tile][i], 64);
}

template <int Sums, int Unsigned, int Signed>
void add_products() {
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 64; column += 4) {
      uint32_t sum;
      std::memcpy(&sum, &tiles[Sums][row][column], 4);
      for (int k = 0; k < 64; ++k) {
        sum += tiles[Unsigned][row][k] * int8_t(tiles[Signed][k / 4][column + k % 4]);
      }
      std::memcpy(&tiles[Sums][row][column], &sum, 4);
    }
  }
}

}  // namespace dlmengine::amx
