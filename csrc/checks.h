// Checks of a CPU op's tensors.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <vector>

namespace dlmengine::checks {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

template <typename T>
const T* data_of(const char* name, const Tensor& t, ScalarType type) {
  STD_TORCH_CHECK(t.scalar_type() == type, name, " must be ", type, ", not ", t.scalar_type());
  STD_TORCH_CHECK(t.is_cpu() && t.is_contiguous(), name, " must be contiguous, and on the CPU");
  return static_cast<const T*>(t.data_ptr());
}

inline bool has_shape(const Tensor& t, std::initializer_list<int64_t> shape) {
  const auto sizes = t.sizes();
  return std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end());
}

template <typename Kernel>
const Kernel& kernel_at(const std::vector<Kernel>& kernels, int64_t number) {
  STD_TORCH_CHECK(0 <= number && number < static_cast<int64_t>(kernels.size()),
                  "this CPU has no kernel ", number);
  return kernels[number];
}

}  // namespace dlmengine::checks
