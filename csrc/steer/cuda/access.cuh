// How the kernels find their share of an edit, and read and write it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "../edit.h"
#include "block.cuh"
#include "geometry.h"

namespace dlmengine::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane_id() { return threadIdx.x % kLanes; }
__device__ inline int warp_id() { return threadIdx.x / kLanes; }
__device__ inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

__device__ inline float widen(float v) { return v; }
__device__ inline float widen(__nv_bfloat16 v) { return __bfloat162float(v); }
__device__ inline float widen(__half v) { return __half2float(v); }

template <typename T>
__device__ inline T narrow(float v) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(v);
  } else if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(v);
  } else {
    return v;
  }
}

// Four neighbouring columns, aligned so as to move in one instruction.
template <typename T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];
};

// Columns [i, i + 4) of a row, where i < width. Those past the width read as zero.
template <bool kAligned, typename T>
__device__ inline Quad<T> load_quad(const T* row, int64_t i, int64_t width, int64_t stride = 1) {
  if constexpr (kAligned) {
    return *reinterpret_cast<const Quad<T>*>(row + i);
  } else {
    Quad<T> quad;
#pragma unroll
    for (int c = 0; c < 4; ++c) quad.at[c] = i + c < width ? row[(i + c) * stride] : narrow<T>(0);
    return quad;
  }
}

template <bool kAligned, typename T>
__device__ inline void store_quad(Quad<T> quad, T* row, int64_t i, int64_t width, int64_t stride) {
  if constexpr (kAligned) {
    *reinterpret_cast<Quad<T>*>(row + i) = quad;
  } else {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (i + c < width) row[(i + c) * stride] = quad.at[c];
    }
  }
}

__device__ inline void add_scaled(Quad<float>& sum, float weight, const Quad<float>& quad) {
#pragma unroll
  for (int c = 0; c < 4; ++c) sum.at[c] += weight * quad.at[c];
}

// max(s, -relu(h)) for s <= 0, by comparisons, as fmaxf would swallow a NaN.
__device__ inline float clamped(float s, float h) { return h <= 0 ? 0 : (-h < s ? s : -h); }

// The part of x that this block edits.
struct Share {
  int64_t b;
  int64_t first_token, end_token;
  int64_t first_column, end_column;
};

__device__ inline Share share_of_block(const Edit& e, const Geometry& g) {
  // Both divide the grid's size, so the cheaper 32-bit division is exact.
  const unsigned slices = static_cast<unsigned>(g.slices), spans = static_cast<unsigned>(g.spans);
  const int64_t token = blockIdx.x / slices % spans * g.span_tokens;
  const int64_t column = blockIdx.x % slices * g.slice_columns;
  return {blockIdx.x / slices / spans, token, least(token + g.span_tokens, e.length), column,
          least(column + g.slice_columns, e.width)};
}

// Row b's strengths, or null if its indices are out of range.
__device__ inline const float* strengths_of(const Edit& e, int64_t b) {
  const int64_t row = e.row.data[b * e.row.stride[0]], step = e.step.data[b * e.step.stride[0]];
  if (row < 0 || row >= e.table_rows || step < 0 || step >= e.table_steps) return nullptr;
  return e.alpha.data + row * e.alpha.stride[0] + step * e.alpha.stride[1];
}

__device__ inline float shift_of(const Edit& e, const float* strengths, int64_t feature) {
  float s = 0;
#pragma unroll 4
  for (int64_t a = 0; a < e.attributes; ++a) {
    s += strengths[a * e.alpha.stride[2]] * e.delta[a * e.features + feature];
  }
  return s;
}

template <typename T>
__device__ inline T* state_of(const Edit& e, int64_t b, int64_t t) {
  return static_cast<T*>(e.x.data) + b * e.x.stride[0] + t * e.x.stride[1];
}

__device__ inline float activation_of(const Edit& e, int64_t b, int64_t t, int64_t feature) {
  return e.h.data[b * e.h.stride[0] + t * e.h.stride[1] + feature * e.h.stride[2]];
}

__device__ inline bool is_steered(const Edit& e, int64_t b, int64_t t) {
  return !e.mask.data || e.mask.data[b * e.mask.stride[0] + t * e.mask.stride[1]];
}

// Bit n says whether token first + n is to be edited, for n < count <= 32. A whole warp calls it.
__device__ inline unsigned live_tokens(const Edit& e, const Share& share, int64_t first,
                                       int count) {
  const int64_t t = first + lane_id();
  return __ballot_sync(kAllLanes,
                       lane_id() < count && t < share.end_token && is_steered(e, share.b, t));
}

// x[b, first + n, i : i + 4] += scale * change(n), for the live n < N. The compiler may not move a
// load above a store to x, so kInFlight tokens are loaded before any is stored.
template <typename T, bool kAligned, int N, int kInFlight, typename Change>
__device__ __forceinline__ void add_to_tokens(const Edit& e, int64_t b, int64_t first,
                                              unsigned live, int64_t i, Change change) {
  static_assert(N % kInFlight == 0);
  // Pointers step from token to token: N products of a stride would be kept in 2 N registers.
  T* to = state_of<T>(e, b, first);
  const T* from = to;
  int64_t scale_at = b * e.scale.stride[0] + first * e.scale.stride[1];
#pragma unroll
  for (int base = 0; base < N; base += kInFlight) {
    Quad<T> x[kInFlight] = {};
    float scale[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n, from += e.x.stride[1], scale_at += e.scale.stride[1]) {
      if (!(live >> (base + n) & 1)) continue;
      x[n] = load_quad<kAligned>(from, i, e.width, e.x.stride[2]);
      scale[n] = e.scale.data ? e.scale.data[scale_at] : 1.f;
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n, to += e.x.stride[1]) {
      if (!(live >> (base + n) & 1)) continue;
      const Quad<float> sum = change(base + n);
      Quad<T> out;
#pragma unroll
      for (int c = 0; c < 4; ++c) out.at[c] = narrow<T>(widen(x[n].at[c]) + scale[n] * sum.at[c]);
      store_quad<kAligned>(out, to, i, e.width, e.x.stride[2]);
    }
  }
}

}  // namespace dlmengine::cuda
