// Compiles the kernel for each instruction set.
#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "../../targets.h"
#include "../attention.h"

namespace dlmengine::attention {
namespace {

namespace portable {
#ifdef __aarch64__
constexpr int kLanes = 4, kRows = 8;
#else
constexpr int kLanes = 4, kRows = 4;
#endif
#include "../../vectors.h"
#include "kernel.h"
}  // namespace portable

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kRows = 6;
#include "../../vectors.h"
#include "kernel.h"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma")
namespace avx512 {
constexpr int kLanes = 16, kRows = 8;
#include "../../vectors.h"
#include "kernel.h"
}  // namespace avx512
END_TARGET
#endif

}  // namespace

const std::vector<Kernel>& kernels() {
  static const auto supported = [] {
    std::vector<Kernel> found;
#ifdef __x86_64__
    if (has_avx512()) found.push_back({"avx512", avx512::attend, avx512::multiply});
    if (has_avx2()) found.push_back({"avx2", avx2::attend, avx2::multiply});
#endif
    found.push_back({"portable", portable::attend, portable::multiply});
    return found;
  }();
  return supported;
}

}  // namespace dlmengine::attention
