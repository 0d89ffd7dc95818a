// Compiles the kernel for each instruction set, around that set's way to multiply bytes.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>

#include "../../targets.h"
#include "../product.h"

#if defined(HAS_NEW_X86) && defined(__linux__)
#include "amx.h"
#endif

namespace dlmengine::matmul {
namespace {

// Floats hold four products' sum exactly.
namespace portable {
constexpr int kLanes = 4, kTokens = 4, kFloatTokens = 6, kBias = 0;
using Code = float;
#include "../../vectors.h"

inline Bytes levels(Bytes index) {
#ifdef __aarch64__
  return (Bytes)vqtbl1q_s8(vld1q_s8(kLevels), (uint8x16_t)index);
#else
  int8_t bytes[16];
  store(bytes, index);
  for (int8_t& byte : bytes) byte = kLevels[byte];
  return load<Bytes>(bytes);
#endif
}

struct Dot {
  using Weights = std::array<Floats, 4>;
  static Weights prepare(Bytes bytes) {
    Weights w;
    UNROLLED for (int i = 0; i < 4; ++i) {
      w[i] = __builtin_convertvector((Ints)((Words)bytes << (24 - 8 * i)) >> 24, Floats);
    }
    return w;
  }
  static Words add(Words sum, const Weights& w, const Code* x) {
    const Floats products = w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3];
    return sum + (Words)__builtin_convertvector(products, Ints);
  }
};

#include "kernel.h"
}  // namespace portable

// Apple's compilers assume these instructions, and others do with -mcpu=native.
#ifdef __ARM_FEATURE_DOTPROD
namespace neon {
constexpr int kLanes = 4, kTokens = 8, kFloatTokens = 12, kBias = 0;
using Code = int8_t;
#include "../../vectors.h"
using portable::levels;

struct Dot {
  using Weights = Bytes;
  static Weights prepare(Bytes bytes) { return bytes; }
  static Words add(Words sum, Weights w, const Code* x) {
    return (Words)vdotq_lane_s32((int32x4_t)sum, (int8x16_t)w, vcreate_s8(load<uint32_t>(x)), 0);
  }
};

#include "kernel.h"
}  // namespace neon
#endif

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kTokens = 4, kFloatTokens = 6, kBias = 0;
using Code = int8_t;
#include "../../vectors.h"

inline Bytes levels(Bytes index) {
  const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kLevels));
  return (Bytes)_mm256_shuffle_epi8(table, (__m256i)index);
}

// vpmaddubsw would saturate on biased inputs, so the weights' signs move to the inputs.
struct Dot {
  struct Weights {
    __m256i size, sign;
  };
  static Weights prepare(Bytes bytes) { return {_mm256_abs_epi8((__m256i)bytes), (__m256i)bytes}; }
  static Words add(Words sum, const Weights& w, const Code* x) {
    const __m256i four = _mm256_sign_epi8(_mm256_set1_epi32(load<int32_t>(x)), w.sign);
    sum += (Words)_mm256_madd_epi16(_mm256_maddubs_epi16(w.size, four), _mm256_set1_epi16(1));
    asm("" : "+x"(sum));  // or the compiler reorders the sums, and runs out of registers
    return sum;
  }
};

#include "kernel.h"
}  // namespace avx2
END_TARGET

#ifdef HAS_NEW_X86
BEGIN_TARGET("avx2,fma,avxvnni")
namespace avx_vnni {
constexpr int kLanes = 8, kTokens = 6, kFloatTokens = 6, kBias = 128;
using Code = uint8_t;
#include "../../vectors.h"
using avx2::levels;

struct Dot {
  using Weights = Bytes;
  static Weights prepare(Bytes bytes) { return bytes; }
  static Words add(Words sum, Weights w, const Code* x) {
    const __m256i four = _mm256_set1_epi32(load<int32_t>(x));
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(four), "x"(w));
    return sum;
  }
};

#include "kernel.h"
}  // namespace avx_vnni
END_TARGET
#endif

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma")
namespace vnni {
constexpr int kLanes = 16, kTokens = 12, kFloatTokens = 12, kBias = 128;
using Code = uint8_t;
#include "../../vectors.h"

inline Bytes levels(Bytes index) {
  const __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(kLevels));
  return (Bytes)_mm512_shuffle_epi8(table, (__m512i)index);
}

struct Dot {
  using Weights = Bytes;
  static Weights prepare(Bytes bytes) { return bytes; }
  // With the intrinsic, GCC copies each sum to another register and back.
  static Words add(Words sum, Weights w, const Code* x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_epi32(load<int32_t>(x))), "v"(w));
    return sum;
  }
};

#include "kernel.h"
}  // namespace vnni

#ifdef DLMENGINE_AMX
namespace tiled {
constexpr int kLanes = 16, kTokens = 16, kFloatTokens = 12, kBias = 128;
using Code = uint8_t;
#include "../../vectors.h"
using vnni::Dot, vnni::levels;

#define WITH_AMX
#include "kernel.h"
#undef WITH_AMX
}  // namespace tiled
#endif
END_TARGET
#endif

}  // namespace

#define KERNEL(name, set) \
  Kernel { name, set::scratch_bytes, set::round, set::multiply, set::pack, set::unpack_row }

const std::vector<Kernel>& kernels() {
  static const auto supported = [] {
    std::vector<Kernel> found;
#ifdef __x86_64__
    const bool has_vnni = has_avx512() && __builtin_cpu_supports("avx512vnni");
#ifdef DLMENGINE_AMX
    if (has_vnni && amx::is_usable()) found.push_back(KERNEL("amx", tiled));
#endif
    if (has_vnni) found.push_back(KERNEL("avx512-vnni", vnni));
#ifdef HAS_NEW_X86
    if (has_avx2() && __builtin_cpu_supports("avxvnni")) {
      found.push_back(KERNEL("avx-vnni", avx_vnni));
    }
#endif
    if (has_avx2()) found.push_back(KERNEL("avx2", avx2));
#elif defined(__ARM_FEATURE_DOTPROD)
    found.push_back(KERNEL("neon", neon));
#endif
    found.push_back(KERNEL("portable", portable));
    return found;
  }();
  return supported;
}

}  // namespace dlmengine::matmul
