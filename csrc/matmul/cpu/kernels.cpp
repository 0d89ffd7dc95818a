// Compiles the kernel for each instruction set, around that set's way to multiply bytes.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "../../targets.h"
#include "../product.h"

namespace dlmengine::matmul {
namespace {

// A group's sum is below 2^24, so floats hold it exactly.
namespace portable {
constexpr int kLanes = 4, kTokens = 4, kFloatTokens = 6;
using Code = float;
#include "../../vectors.h"

template <int Bits>
struct Dot {
  using Sum = Floats;
  using Weights = std::array<Floats, 4>;
  static Sum start(int32_t offset) { return Floats{} + static_cast<float>(offset); }
  static Weights prepare(Words words) {
    Weights w;
    UNROLLED for (int i = 0; i < 4; ++i) {
      w[i] = __builtin_convertvector((Ints)(words >> 8 * i & 0xff), Floats);
    }
    return w;
  }
  static Sum add(Sum sum, const Weights& w, const Code* x) {
    const Floats four = load<Floats>(x);
    UNROLLED for (int i = 0; i < 4; ++i) sum += w[i] * four[i];
    return sum;
  }
  static Floats finish(Sum sum, int32_t) { return sum; }
};

#include "kernel.h"
}  // namespace portable

// Apple's compilers assume these instructions, and others do with -mcpu=native.
#ifdef __ARM_FEATURE_DOTPROD
namespace neon {
constexpr int kLanes = 4, kTokens = 6, kFloatTokens = 12;
using Code = int8_t;
#include "../../vectors.h"

// sdot takes both sides as signed.
template <int Bits>
struct Dot {
  using Sum = Ints;
  using Weights = Words;
  static Sum start(int32_t offset) { return Sum{} + (Bits == 8 ? 0 : offset); }
  static Weights prepare(Words words) { return Bits == 8 ? words ^ 0x80808080u : words; }
  static Sum add(Sum sum, Weights w, const Code* x) {
    const int8x8_t four = vcreate_s8(load<uint32_t>(x));
    return (Sum)vdotq_lane_s32((int32x4_t)sum, (int8x16_t)w, four, 0);
  }
  static Floats finish(Sum sum, int32_t) { return __builtin_convertvector(sum, Floats); }
};

#include "kernel.h"
}  // namespace neon
#endif

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kTokens = 4, kFloatTokens = 6;
using Code = int8_t;
#include "../../vectors.h"

inline __m256i add_pairs(__m256i halves) { return _mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }

template <int Bits>
struct Dot;

// vpmaddubsw would saturate on biased codes, so the weights' signs move to the inputs.
template <>
struct Dot<8> {
  using Sum = Ints;
  struct Weights {
    __m256i size, sign;
  };
  static Sum start(int32_t) { return Sum{}; }
  static Weights prepare(Words words) {
    const __m256i w = (__m256i)(words ^ 0x80808080u);
    return {_mm256_abs_epi8(w), w};
  }
  static Sum add(Sum sum, const Weights& w, const Code* x) {
    const __m256i four = _mm256_sign_epi8(_mm256_set1_epi32(load<int32_t>(x)), w.sign);
    return sum + (Ints)add_pairs(_mm256_maddubs_epi16(w.size, four));
  }
  static Floats finish(Sum sum, int32_t) { return __builtin_convertvector(sum, Floats); }
};

// Half a group's products fit in 16 bits.
template <>
struct Dot<4> {
  static_assert(kGroup / 2 * 15 * 127 <= INT16_MAX);
  using Sum = __m256i;
  using Weights = Words;
  static Sum start(int32_t) { return Sum{}; }
  static Weights prepare(Words words) { return words; }
  static Sum add(Sum sum, Weights w, const Code* x) {
    const __m256i four = _mm256_set1_epi32(load<int32_t>(x));
    return _mm256_add_epi16(sum, _mm256_maddubs_epi16((__m256i)w, four));
  }
  static Floats finish(Sum sum, int32_t offset) {
    return __builtin_convertvector((Ints)add_pairs(sum) + offset, Floats);
  }
};

#include "kernel.h"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma")
namespace vnni {
constexpr int kLanes = 16, kTokens = 6, kFloatTokens = 12;
using Code = int8_t;
#include "../../vectors.h"

template <int Bits>
struct Dot {
  using Sum = Ints;
  using Weights = Words;
  static Sum start(int32_t offset) { return Sum{} + offset; }
  static Weights prepare(Words words) { return words; }
  static Sum add(Sum sum, Weights w, const Code* x) {
    return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, _mm512_set1_epi32(load<int32_t>(x)));
  }
  static Floats finish(Sum sum, int32_t) { return __builtin_convertvector(sum, Floats); }
};

#include "kernel.h"
}  // namespace vnni
END_TARGET
#endif

}  // namespace

const std::vector<Kernel>& kernels() {
  static const auto supported = [] {
    std::vector<Kernel> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      found.push_back({"avx512-vnni", vnni::scratch_bytes, vnni::round, vnni::multiply});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", avx2::scratch_bytes, avx2::round, avx2::multiply});
    }
#elif defined(__ARM_FEATURE_DOTPROD)
    found.push_back({"neon", neon::scratch_bytes, neon::round, neon::multiply});
#endif
    found.push_back({"portable", portable::scratch_bytes, portable::round, portable::multiply});
    return found;
  }();
  return supported;
}

}  // namespace dlmengine::matmul
