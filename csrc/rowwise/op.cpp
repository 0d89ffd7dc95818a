// The norms and the rotation in float32, each in one call. In plain torch they take several, or
// wake every thread, which for a few tokens costs far more than their arithmetic.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <numeric>
#include <optional>

#include "../checks.h"

namespace dlmengine::rowwise {
namespace {

using namespace checks;

// A new tensor shaped as x, whose rows `fill` writes, given their number and place.
template <typename Fill>
Tensor by_row(const Tensor& x, int64_t width, Fill fill) {
  constexpr int64_t kWorthAThread = 1 << 15;
  Tensor y = torch::stable::new_empty(x, x.sizes());
  float* to = static_cast<float*>(y.data_ptr());
  const auto some = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) fill(row, to + row * width);
  };
  torch::stable::parallel_for(0, x.numel() / width, 1 + kWorthAThread / width, some);
  return y;
}

// The mean of term(x[i]).
template <typename Term>
float mean_of(const float* x, int64_t width, Term term) {
  constexpr int kSums = 32;  // which compilers keep in vectors
  float sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= width; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += term(x[i + j]);
  }
  for (; i < width; ++i) sums[i % kSums] += term(x[i]);
  return std::accumulate(sums, sums + kSums, 0.0) / width;
}

// The layer norm if `is_centred`, and otherwise the RMS norm.
Tensor norm(Tensor x, std::optional<Tensor> weight, std::optional<Tensor> bias, double epsilon,
            bool is_centred) {
  const int64_t width = x.dim() ? x.size(x.dim() - 1) : 0;
  STD_TORCH_CHECK(width > 0, "x must have at least one channel");
  STD_TORCH_CHECK(!weight || has_shape(*weight, {width}), "weight must have shape [", width, "]");
  STD_TORCH_CHECK(!bias || has_shape(*bias, {width}), "bias must have shape [", width, "]");
  const float* from = data_of<float>("x", x, ScalarType::Float);
  const float* gain = weight ? data_of<float>("weight", *weight, ScalarType::Float) : nullptr;
  const float* shift = bias ? data_of<float>("bias", *bias, ScalarType::Float) : nullptr;
  return by_row(x, width, [=](int64_t row, float* __restrict y) {
    const float* own = from + row * width;
    const float mean = is_centred ? mean_of(own, width, [](float v) { return v; }) : 0;
    const float variance = mean_of(own, width, [=](float v) { return (v - mean) * (v - mean); });
    const float scale = 1 / std::sqrt(variance + float(epsilon));
    for (int64_t i = 0; i < width; ++i) y[i] = (own[i] - mean) * scale * (gain ? gain[i] : 1);
    for (int64_t i = 0; shift && i < width; ++i) y[i] += shift[i];
  });
}

// x [B, L, heads, D] may be a slice of the heads. turn is [B, L, 2, D]: cosines, and signed sines.
Tensor rotate(Tensor x, Tensor turn) {
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float && x.is_cpu() && x.dim() == 4 &&
                      x.size(3) > 0 && x.size(3) % 2 == 0 && x.stride(3) == 1,
                  "x must be Float [B, L, heads, D] on the CPU, with D even and contiguous");
  const int64_t length = x.size(1), heads = x.size(2), size = x.size(3), half = size / 2;
  STD_TORCH_CHECK(has_shape(turn, {x.size(0), length, 2, size}), "turn must be [B, L, 2, D]");
  const int64_t stride[] = {x.stride(0), x.stride(1), x.stride(2)};
  const float* from = static_cast<const float*>(x.data_ptr());
  const float* turns = data_of<float>("turn", turn, ScalarType::Float);
  return by_row(x, std::max<int64_t>(heads, 1) * size, [=](int64_t token, float* __restrict y) {
    const float* own = from + token / length * stride[0] + token % length * stride[1];
    const float *cos = turns + token * 2 * size, *sin = cos + size;
    for (int64_t head = 0; head < heads; ++head, own += stride[2], y += size) {
      for (int64_t i = 0; i < half; ++i) y[i] = own[i] * cos[i] + own[i + half] * sin[i];
      for (int64_t i = half; i < size; ++i) y[i] = own[i] * cos[i] + own[i - half] * sin[i];
    }
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dlmengine, m) {
  m.def("norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, bool is_centred) -> Tensor");
  m.def("rotate(Tensor x, Tensor turn) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dlmengine, CPU, m) {
  m.impl("norm", TORCH_BOX(&norm));
  m.impl("rotate", TORCH_BOX(&rotate));
}

}  // namespace dlmengine::rowwise
