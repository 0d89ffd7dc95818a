// The op's schema, and the checks that turn its tensors into an Edit.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

#include "edit.h"

namespace dlmengine {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kAny = -1;

template <typename Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

void check(const char* name, const Tensor& t, const Tensor& x, ScalarType type,
           std::initializer_list<int64_t> shape) {
  const auto sizes = t.sizes();
  const auto fits = [](int64_t want, int64_t have) { return want == kAny || want == have; };
  STD_TORCH_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits), name,
                  " must have shape ", describe(shape), ", not ", describe(sizes));
  STD_TORCH_CHECK(t.scalar_type() == type, name, " must be ", type, ", not ", t.scalar_type());
  STD_TORCH_CHECK(t.device() == x.device(), name, " must be on the same device as x");
}

template <typename T, int N>
View<T, N> view_of(const Tensor& t) {
  View<T, N> view{static_cast<T*>(t.data_ptr()), {}};
  std::copy_n(t.strides().begin(), N, view.stride);
  return view;
}

const float* weights(const char* name, const Tensor& t, const Tensor& x,
                     std::initializer_list<int64_t> shape) {
  check(name, t, x, ScalarType::Float, shape);
  STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
  return static_cast<const float*>(t.data_ptr());
}

Dtype dtype_of(const Tensor& x) {
  const ScalarType type = x.scalar_type();
  if (type == ScalarType::BFloat16) return Dtype::kBFloat16;
  if (type == ScalarType::Half) return Dtype::kFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "x must be float32, bfloat16 or float16, not ", type);
  return Dtype::kFloat32;
}

// An expanded or unfolded view would be edited more than once, and by racing threads.
void check_no_overlap(const Tensor& x) {
  std::array<std::pair<int64_t, int64_t>, 3> axes;
  for (int i = 0; i < 3; ++i) axes[i] = {x.stride(i), x.size(i)};
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    STD_TORCH_CHECK(size == 1 || stride > reach, "x overlaps itself in memory: clone it first");
    reach += stride * (size - 1);
  }
}

void steer_(Tensor x, Tensor alpha, Tensor row, Tensor step, int64_t layer, Tensor delta,
            Tensor w_enc, Tensor b_enc, Tensor w_dec, bool clamp, OptionalTensor mask,
            OptionalTensor h, OptionalTensor scale) {
  Edit e{};
  check("x", x, x, x.scalar_type(), {kAny, kAny, kAny});
  e.x = view_of<void, 3>(x);
  e.dtype = dtype_of(x);
  e.batch = x.size(0);
  e.length = x.size(1);
  e.width = x.size(2);

  check("alpha", alpha, x, ScalarType::Float, {kAny, kAny, kAny, kAny});
  STD_TORCH_CHECK(0 <= layer && layer < alpha.size(2), "layer ", layer, " is not among alpha's ",
                  alpha.size(2));
  e.alpha = {static_cast<const float*>(alpha.data_ptr()) + layer * alpha.stride(2),
             {alpha.stride(0), alpha.stride(1), alpha.stride(3)}};
  e.table_rows = alpha.size(0);
  e.table_steps = alpha.size(1);
  e.attributes = alpha.size(3);
  check("row", row, x, ScalarType::Long, {e.batch});
  check("step", step, x, ScalarType::Long, {e.batch});
  e.row = view_of<const int64_t, 1>(row);
  e.step = view_of<const int64_t, 1>(step);

  e.delta = weights("delta", delta, x, {e.attributes, kAny});
  e.features = delta.size(1);
  e.w_enc = weights("w_enc", w_enc, x, {e.features, e.width});
  e.b_enc = weights("b_enc", b_enc, x, {e.features});
  e.w_dec = weights("w_dec", w_dec, x, {e.features, e.width});
  e.clamp = clamp;

  if (mask) {
    check("mask", *mask, x, ScalarType::Bool, {e.batch, e.length});
    e.mask = view_of<const bool, 2>(*mask);
  }
  if (h) {
    check("h", *h, x, ScalarType::Float, {e.batch, e.length, e.features});
    e.h = view_of<const float, 3>(*h);
  }
  if (scale) {
    check("scale", *scale, x, ScalarType::Float, {e.batch, e.length});
    e.scale = view_of<const float, 2>(*scale);
  }

  if (x.numel() == 0 || e.features == 0) return;
  check_no_overlap(x);
#ifdef DLMENGINE_CUDA
  if (x.is_cuda()) return run_cuda(e, x.get_device_index());
#endif
  run_cpu(e);
}

}  // namespace

STABLE_TORCH_LIBRARY(dlmengine, m) {
  m.def(
      "steer_(Tensor(a!) x, Tensor alpha, Tensor row, Tensor step, int layer, Tensor delta, "
      "Tensor w_enc, Tensor b_enc, Tensor w_dec, bool clamp, Tensor? mask=None, Tensor? h=None, "
      "Tensor? scale=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(dlmengine, CPU, m) { m.impl("steer_", TORCH_BOX(&steer_)); }

#ifdef DLMENGINE_CUDA
STABLE_TORCH_LIBRARY_IMPL(dlmengine, CUDA, m) { m.impl("steer_", TORCH_BOX(&steer_)); }
#endif

}  // namespace dlmengine
