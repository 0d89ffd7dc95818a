// The packed product's schema and checks, and its spread over torch's threads.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "../checks.h"
#include "product.h"

namespace dlmengine::matmul {
namespace {

using namespace checks;

void run(const Product& p, const Kernel& kernel) {
  // Waking a thread costs a few microseconds: about this much of each kind of work.
  constexpr int64_t kInputs = 1 << 14, kProducts = 1 << 20;
  const std::unique_ptr<char[]> scratch(new char[kernel.scratch_bytes(p)]);
  torch::stable::parallel_for(0, p.tokens, 1 + kInputs / p.inputs, [&](int64_t begin, int64_t end) {
    kernel.round(p, scratch.get(), begin, end);
  });
  // Reading a weight takes about as long as using it for eight tokens.
  const int64_t grain = 1 + kProducts / (kPanel * p.inputs * (p.block() + 8)), pieces = p.pieces();
  // Cores differ in speed, so each takes more pieces whenever it is free, and fewer toward the end.
  std::atomic<int64_t> next{0};
  torch::stable::parallel_for(0, pieces, grain, [&](int64_t begin, int64_t end) {
    if (end - begin == pieces) return kernel.multiply(p, scratch.get(), begin, end);
    const int64_t parts = 2 * pieces / (end - begin);
    while (true) {
      const int64_t count = std::max((pieces - next) / parts, grain);
      const int64_t first = next.fetch_add(count);
      if (first >= pieces) return;
      kernel.multiply(p, scratch.get(), first, std::min(first + count, pieces));
    }
  });
}

Tensor product(Tensor x, Tensor codes, std::optional<Tensor> scales, std::optional<Tensor> bias,
               int64_t outputs, int64_t activation, int64_t kernel, bool is_gated) {
  STD_TORCH_CHECK(x.dim() > 0 && x.size(x.dim() - 1) > 0 && outputs > 0,
                  "there must be at least one input and one output");
  STD_TORCH_CHECK(0 <= activation && activation <= static_cast<int>(Activation::kSilu),
                  "there is no activation ", activation);
  STD_TORCH_CHECK(0 <= kernel && kernel < static_cast<int64_t>(kernels().size()),
                  "this CPU has no kernel ", kernel);
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  Product p{};
  p.x = data_of<float>("x", x, ScalarType::Float);
  p.inputs = shape.back();
  p.tokens = x.numel() / p.inputs;
  p.outputs = shape.back() = outputs;
  p.activation = static_cast<Activation>(activation);
  p.is_gated = is_gated;

  p.codes = data_of<uint8_t>("codes", codes, ScalarType::Byte);
  if (scales) p.scales = data_of<uint16_t>("scales", *scales, ScalarType::BFloat16);
  const int64_t bits = codes.dim() == 5 ? codes.size(2) : 0;
  const bool is_scaled = scales ? (bits == 4 || bits == 8) &&
                                      has_shape(*scales, {p.panels(), p.groups(), kPanel})
                                : bits == 32;
  p.bits = bits;
  STD_TORCH_CHECK(is_scaled && has_shape(codes, {p.panels(), p.groups(), bits, kPanel, 4}),
                  "codes and scales are not packed for ", p.inputs, " inputs and ", outputs,
                  " outputs");
  if (bias) {
    STD_TORCH_CHECK(!is_gated, "a gated product takes no bias");
    STD_TORCH_CHECK(has_shape(*bias, {outputs}), "bias must have shape [", outputs, "]");
    p.bias = data_of<float>("bias", *bias, ScalarType::Float);
  }

  Tensor y = torch::stable::new_empty(x, shape);
  p.y = static_cast<float*>(y.data_ptr());
  if (p.tokens > 0) run(p, kernels()[kernel]);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dlmengine, m) {
  m.def(
      "product(Tensor x, Tensor codes, Tensor? scales, Tensor? bias, int outputs, int activation, "
      "int kernel, bool is_gated=False) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dlmengine, CPU, m) { m.impl("product", TORCH_BOX(&product)); }

}  // namespace dlmengine::matmul
