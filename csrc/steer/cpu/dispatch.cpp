// Compiles the kernel once for each instruction set, picks one, and spreads it over torch's threads.
#include "dispatch.h"

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "../../targets.h"
#include "../edit.h"

namespace dlmengine {
namespace {

// Tokens that share one pass over a weight row, and so the unit of work of a thread.
constexpr int kGroup = 4;

// kGroup * kColumns accumulators and their operands must fit the register file.
namespace portable {
#ifdef __aarch64__
// Four multiply-add units of latency 4 need 16 sums in flight. With 24, some would spill.
constexpr int kLanes = 4, kColumns = 5;
#else
constexpr int kLanes = 4, kColumns = 3;
#endif
#include "kernel.h"
}  // namespace portable

#ifdef __x86_64__
#define KERNEL_HAS_F16C
BEGIN_TARGET("avx2,fma,f16c")
namespace avx2 {
constexpr int kLanes = 8, kColumns = 3;
#include "kernel.h"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,f16c")
namespace avx512 {
constexpr int kLanes = 16, kColumns = 6;
#include "kernel.h"
}  // namespace avx512
END_TARGET
#endif

struct Kernel {
  const char* name;
  void (*run)(const Edit&, int64_t, int64_t);
};

const std::vector<Kernel> supported = [] {
  std::vector<Kernel> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (has_avx512()) found.push_back({"avx512", avx512::run});
  if (has_avx2()) found.push_back({"avx2", avx2::run});
#endif
  found.push_back({"portable", portable::run});
  return found;
}();

std::atomic<size_t> active{0};

}  // namespace

std::vector<std::string> cpu_kernels() {
  std::vector<std::string> names;
  for (const Kernel& kernel : supported) names.emplace_back(kernel.name);
  return names;
}

std::string cpu_kernel() { return supported[active].name; }

void use_cpu_kernel(const std::string& name) {
  const auto names = cpu_kernels();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this CPU has no kernel named " + name);
  active = found - names.begin();
}

void run_cpu(const Edit& e) {
  const auto run = supported[active].run;
  const int64_t tokens = e.batch * e.length, groups = (tokens + kGroup - 1) / kGroup;
  // Waking a thread costs a few microseconds: about this many multiply-adds.
  constexpr int64_t kWorthAThread = 1 << 18;
  const int64_t grain = 1 + kWorthAThread / (kGroup * e.width * e.features);
  torch::stable::parallel_for(0, groups, grain, [&](int64_t begin, int64_t end) {
    run(e, begin * kGroup, std::min(end * kGroup, tokens));
  });
}

}  // namespace dlmengine
