// The RMS norm and the rotation in float32, each in one call. In plain torch they take seven and
// five, which for a few tokens costs far more than their arithmetic.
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

float sum_of_squares(const float* x, int64_t width) {
  constexpr int kSums = 32;  // which compilers keep in vectors
  float sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= width; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += x[i + j] * x[i + j];
  }
  for (; i < width; ++i) sums[i % kSums] += x[i] * x[i];
  return std::accumulate(sums, sums + kSums, 0.0);
}

Tensor rms_norm(Tensor x, std::optional<Tensor> weight, double epsilon) {
  const int64_t width = x.dim() ? x.size(x.dim() - 1) : 0;
  STD_TORCH_CHECK(width > 0, "x must have at least one channel");
  STD_TORCH_CHECK(!weight || has_shape(*weight, {width}), "weight must have shape [", width, "]");
  const float* from = data_of<float>("x", x, ScalarType::Float);
  const float* gain = weight ? data_of<float>("weight", *weight, ScalarType::Float) : nullptr;
  return by_row(x, width, [=](int64_t row, float* __restrict y) {
    const float* own = from + row * width;
    const float scale = 1 / std::sqrt(sum_of_squares(own, width) / width + float(epsilon));
    for (int64_t i = 0; i < width; ++i) y[i] = gain ? own[i] * scale * gain[i] : own[i] * scale;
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
  return by_row(x, size, [=](int64_t row, float* __restrict y) {
    const int64_t token = row / heads;
    const float* own =
        from + token / length * stride[0] + token % length * stride[1] + row % heads * stride[2];
    const float *cos = turns + token * 2 * size, *sin = cos + size;
    for (int64_t i = 0; i < half; ++i) y[i] = own[i] * cos[i] + own[i + half] * sin[i];
    for (int64_t i = half; i < size; ++i) y[i] = own[i] * cos[i] + own[i - half] * sin[i];
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dlmengine, m) {
  m.def("rms_norm(Tensor x, Tensor? weight, float epsilon) -> Tensor");
  m.def("rotate(Tensor x, Tensor turn) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dlmengine, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("rotate", TORCH_BOX(&rotate));
}

}  // namespace dlmengine::rowwise
