// The schemas and checks of the packed product, packing and lookup, and their spread over threads.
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
using torch::stable::parallel_for;
using OptionalTensor = std::optional<Tensor>;

// Waking a thread costs a few microseconds: about this much of each kind of work.
constexpr int64_t kInputs = 1 << 14, kProducts = 1 << 20;

// Products whose tokens, or pieces, are numbered end to end.
struct Numbering {
  std::vector<int64_t> starts{0};

  void add(int64_t count) { starts.push_back(starts.back() + count); }
  int64_t size() const { return starts.back(); }

  // Calls work(product, begin, end) with each product's own part of a range.
  template <typename Work>
  void split(int64_t begin, int64_t end, Work work) const {
    size_t n = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[n] < end; ++n) {
      work(n, std::max(begin, starts[n]) - starts[n], std::min(end, starts[n + 1]) - starts[n]);
    }
  }
};

// The products have some tokens each, and matrices of one shape.
void run(const std::vector<Product>& products, const Kernel& kernel) {
  Numbering lines, tokens, pieces;
  for (const Product& p : products) {
    lines.add(kernel.scratch_bytes(p) / sizeof(Line) + 1);
    tokens.add(p.tokens);
    pieces.add(p.pieces());
  }
  const std::unique_ptr<Line[]> scratch(new Line[lines.size()]);
  const int64_t inputs = products[0].w.inputs, count = pieces.size();
  parallel_for(0, tokens.size(), 1 + kInputs / inputs, [&](int64_t from, int64_t to) {
    tokens.split(from, to, [&](size_t n, int64_t begin, int64_t end) {
      kernel.round(products[n], &scratch[lines.starts[n]], begin, end);
    });
  });

  const auto multiply = [&](size_t n, int64_t begin, int64_t end) {
    kernel.multiply(products[n], &scratch[lines.starts[n]], begin, end);
  };
  // Reading a weight takes about as long as using it for eight tokens.
  const int64_t block = std::min<int64_t>(tokens.size() / products.size(), kBlock);
  const int64_t grain = 1 + kProducts / (kPanel * inputs * (block + 8));
  // Cores differ in speed, so each takes more pieces whenever it is free, and fewer toward the end.
  std::atomic<int64_t> next{0};
  parallel_for(0, count, grain, [&](int64_t from, int64_t to) {
    if (to - from == count) return pieces.split(from, to, multiply);
    const int64_t parts = 2 * count / (to - from);
    while (true) {
      const int64_t some = std::max((count - next) / parts, grain), first = next.fetch_add(some);
      if (first >= count) return;
      pieces.split(first, std::min(first + some, count), multiply);
    }
  });
}

// The first of `stacked` matrices.
Matrix matrix_of(const Tensor& codes, const OptionalTensor& scales, const OptionalTensor& gains,
                 int64_t rows, int64_t inputs, int64_t stacked = 1) {
  STD_TORCH_CHECK(inputs > 0 && rows > 0, "there must be at least one input and one output");
  Matrix w{rows, inputs, codes.dim() == 5 ? static_cast<int>(codes.size(2) / 2) : 0, {}, {}, {}};
  STD_TORCH_CHECK(w.bits == 32 || inputs <= kMostInputs, "there may be ", kMostInputs, " inputs");
  w.codes = const_cast<uint8_t*>(data_of<uint8_t>("codes", codes, ScalarType::Byte));
  if (scales) w.scales = const_cast<float*>(data_of<float>("scales", *scales, ScalarType::Float));
  const int64_t panels = stacked * w.panels();
  if (gains) w.gains = data_of<float>("gains", *gains, ScalarType::Float);
  const bool is_rounded = (w.bits == 5 || w.bits == 8) && gains && has_shape(*gains, {inputs});
  const bool is_scaled =
      scales ? is_rounded && has_shape(*scales, {panels, 2, kPanel}) : w.bits == 32;
  STD_TORCH_CHECK(is_scaled && has_shape(codes, {panels, w.groups(), 2 * w.bits, kPanel, 4}),
                  "codes and scales are not packed for ", inputs, " inputs and ", rows, " rows");
  return w;
}

// With `counts`, matrices are stacked, and each takes that many of the tokens in turn.
Tensor product(Tensor x, Tensor codes, OptionalTensor scales, OptionalTensor gains,
               OptionalTensor bias, int64_t outputs, int64_t activation, int64_t kernel,
               bool is_gated, OptionalTensor residual, OptionalTensor counts) {
  STD_TORCH_CHECK(0 <= activation && activation <= static_cast<int>(Activation::kSilu),
                  "there is no activation ", activation);
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  const int64_t inputs = shape.empty() ? 0 : shape.back(), stacked = counts ? counts->numel() : 1;
  Product p{};
  p.x = data_of<float>("x", x, ScalarType::Float);
  p.w = matrix_of(codes, scales, gains, outputs * (1 + is_gated), inputs, stacked);
  p.outputs = shape.back() = outputs;
  p.activation = static_cast<Activation>(activation);
  p.is_gated = is_gated;
  if (bias) {
    STD_TORCH_CHECK(!is_gated, "a gated product takes no bias");
    STD_TORCH_CHECK(has_shape(*bias, {outputs}), "bias must have shape [", outputs, "]");
    p.bias = data_of<float>("bias", *bias, ScalarType::Float);
  }
  const int64_t tokens = x.numel() / inputs;
  if (residual) {
    STD_TORCH_CHECK(residual->numel() == tokens * outputs, "residual must be shaped as the result");
    p.residual = data_of<float>("residual", *residual, ScalarType::Float);
  }
  Tensor y = torch::stable::new_empty(x, shape);
  p.y = static_cast<float*>(y.data_ptr());

  const int64_t* own = counts ? data_of<int64_t>("counts", *counts, ScalarType::Long) : &tokens;
  std::vector<Product> products;
  int64_t left = tokens;
  for (int64_t n = 0; n < stacked; ++n) {
    STD_TORCH_CHECK(0 <= own[n] && own[n] <= left, "counts must add up to ", tokens, " tokens");
    left -= p.tokens = own[n];
    if (p.tokens > 0) products.push_back(p);
    p.x += p.tokens * inputs, p.y += p.tokens * outputs;
    p.w.codes += p.w.panels() * p.w.panel_bytes();
    if (residual) p.residual += p.tokens * outputs;
    if (scales) p.w.scales += p.w.panels() * 2 * kPanel;
  }
  STD_TORCH_CHECK(left == 0, "counts must add up to ", tokens, " tokens");
  const Kernel& chosen = kernel_at(kernels(), kernel);
  if (tokens > 0) run(products, chosen);
  return y;
}

void pack_(Tensor codes, OptionalTensor scales, OptionalTensor gains, Tensor matrix,
           int64_t kernel) {
  STD_TORCH_CHECK(matrix.dim() == 2, "matrix must be [rows, inputs]");
  const float* from = data_of<float>("matrix", matrix, ScalarType::Float);
  const Matrix w = matrix_of(codes, scales, gains, matrix.size(0), matrix.size(1));
  const auto pack = kernel_at(kernels(), kernel).pack;
  parallel_for(0, w.panels(), 1 + kInputs / (kPanel * w.inputs),
               [&](int64_t begin, int64_t end) { pack(from, w, begin, end); });
}

Tensor lookup(Tensor codes, OptionalTensor scales, OptionalTensor gains, Tensor ids, int64_t rows,
              int64_t inputs) {
  const Matrix w = matrix_of(codes, scales, gains, rows, inputs);
  const int64_t* row = data_of<int64_t>("ids", ids, ScalarType::Long);
  for (int64_t n = 0; n < ids.numel(); ++n) {
    STD_TORCH_CHECK(0 <= row[n] && row[n] < rows, "there is no row ", row[n]);
  }
  std::vector<int64_t> shape(ids.sizes().begin(), ids.sizes().end());
  shape.push_back(inputs);
  Tensor y = torch::stable::new_empty(ids, shape, ScalarType::Float);
  float* to = static_cast<float*>(y.data_ptr());
  parallel_for(0, ids.numel(), 1 + kInputs / inputs, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) kernels()[0].unpack_row(w, row[n], to + n * inputs);
  });
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dlmengine, m) {
  m.def(
      "product(Tensor x, Tensor codes, Tensor? scales, Tensor? gains, Tensor? bias, int outputs, "
      "int activation, int kernel, bool is_gated, Tensor? residual, Tensor? counts) -> Tensor");
  m.def(
      "pack_(Tensor(a!) codes, Tensor(b!)? scales, Tensor? gains, Tensor matrix, int kernel) -> "
      "()");
  m.def(
      "lookup(Tensor codes, Tensor? scales, Tensor? gains, Tensor ids, int rows, int inputs) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dlmengine, CPU, m) {
  m.impl("product", TORCH_BOX(&product));
  m.impl("pack_", TORCH_BOX(&pack_));
  m.impl("lookup", TORCH_BOX(&lookup));
}

}  // namespace dlmengine::matmul
