// Attention in float32 over lanes laid end to end, as plain pointers: all that a kernel knows of
// torch. Its two products also serve as a linear map whose matrix is not packed.
//
// Every sum runs in one order: over channels, or over a lane's keys in blocks counted from its
// first. So a query's result depends neither on the other queries nor on how the work is divided.
#pragma once

#include <cstdint>
#include <vector>

namespace dlmengine::attention {

constexpr int kKeys = 128;      // in a block
constexpr int kMostRows = 384;  // that share one pass over the keys, or over a matrix
constexpr int kWidest = 32;     // a multiple of every register tile's width

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// [tokens, heads, size], with each head contiguous.
struct Heads {
  const float* data;
  int64_t token_stride, head_stride;

  const float* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct Attention {
  Heads q, k, v;
  float* y;  // [tokens, heads, size]; zero for a token that sees no key
  int64_t heads, key_heads, size;
  float scale;
  const Range* seen;  // [tokens]: which of its lane's keys each one sees

  int64_t shared() const { return heads / key_heads; }
  int64_t pitch() const { return (size + kWidest - 1) / kWidest * kWidest; }
  int64_t scratch_floats(int64_t rows) const { return 2 * (kKeys + rows) * pitch(); }
};

// Some of one lane's queries, for one key head.
struct Piece {
  const int64_t* slots;  // where in k and v each of the lane's keys lies
  int64_t key_head;
  Range rows;  // each is token * shared() + a head among those that share; kMostRows at most
};

// y = x W^T
struct Linear {
  const float* x;  // [tokens, inputs]
  const float* w;  // [outputs, inputs] or, if `is_transposed`, [inputs, outputs]
  float* y;        // [tokens, outputs]
  int64_t inputs, outputs;
  bool is_transposed;
};

struct Kernel {
  const char* name;
  void (*attend)(const Attention&, const Piece&, float* scratch);
  void (*multiply)(const Linear&, Range tokens, Range outputs);  // kMostRows tokens at most
};

// Those that this CPU runs, fastest first.
const std::vector<Kernel>& kernels();

}  // namespace dlmengine::attention
