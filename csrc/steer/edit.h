// One steering edit as plain pointers and strides: all that a kernel knows of torch.
//
//   s_j = sum_a alpha[row[b], step[b], layer, a] * delta[a, j]
//   c_j = clamp ? max(s_j, -h_j) : s_j,  h_j = relu(h[b, t, j]) or relu(x . w_enc[j] + b_enc[j])
//   x[b, t] += scale[b, t] * sum_j c_j * w_dec[j]
//
// Sums are float32, and x is rounded once. A row whose indices are out of range, or whose s are
// all zero, is not written; neither is a token whose mask is false.
#pragma once

#include <cstdint>

namespace dlmengine {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

// Strides count elements.
template <typename T, int N>
struct View {
  T* data;  // null where an optional input was left out
  int64_t stride[N];
};

struct Edit {
  View<void, 3> x;  // [batch, length, width]
  Dtype dtype;
  int64_t batch, length, width;

  View<const float, 3> alpha;  // [table_rows, table_steps, attributes], at this layer
  int64_t table_rows, table_steps, attributes;
  View<const int64_t, 1> row, step;  // [batch]

  // Contiguous, but aligned no further than a float.
  const float* delta;  // [attributes, features]
  const float* w_enc;  // [features, width]
  const float* b_enc;  // [features]
  const float* w_dec;  // [features, width]
  int64_t features;
  bool clamp;

  View<const bool, 2> mask;    // [batch, length]
  View<const float, 3> h;      // [batch, length, features]
  View<const float, 2> scale;  // [batch, length]
};

void run_cpu(const Edit& edit);
void run_cuda(const Edit& edit, int device);

}  // namespace dlmengine
