// The clamped edit for more features than shared memory can list: thousands, far beyond a pack's.
//
// Every dot product must see x before the edit, so a block keeps one token's change in shared
// memory while the features stream past. No weight is reused between tokens.
#pragma once

#include "access.cuh"

namespace dlmengine::cuda {

// A whole warp calls it, and every lane gets the result.
template <typename T>
__device__ inline float preactivation(const Edit& e, const T* x, int64_t feature) {
  const float* const row = e.w_enc + feature * e.width;
  float dot = 0;
  for (int64_t i = lane_id(); i < e.width; i += kLanes) dot += widen(x[i * e.x.stride[2]]) * row[i];
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) dot += __shfl_xor_sync(kAllLanes, dot, half);
  return dot + e.b_enc[feature];
}

template <typename T>
__global__ void __launch_bounds__(kThreads) streamed_kernel(const Edit e, const Geometry g) {
  float* const weights = shared_memory();    // [kThreads]
  float* const change = weights + kThreads;  // [width], each column private to one thread

  const Share share = share_of_block(e, g);
  const float* const strengths = strengths_of(e, share.b);
  if (!strengths) return;

  for (int64_t t = share.first_token; t < share.end_token; ++t) {
    if (!is_steered(e, share.b, t)) continue;
    T* const x = state_of<T>(e, share.b, t);
    for (int64_t i = threadIdx.x; i < e.width; i += kThreads) change[i] = 0;

    bool edited = false;
    for (int64_t chunk = 0; chunk < e.features; chunk += kThreads) {
      const int64_t j = chunk + threadIdx.x;
      const float s = j < e.features ? shift_of(e, strengths, j) : 0;
      float h = 0;
      if (e.h.data) {
        if (s < 0) h = activation_of(e, share.b, t, j);
      } else {
        const unsigned lowered = __ballot_sync(kAllLanes, s < 0);
        for (int lane = 0; lane < kLanes; ++lane) {
          if (!(lowered >> lane & 1)) continue;
          const float value = preactivation(e, x, j - lane_id() + lane);
          if (lane == lane_id()) h = value;
        }
      }
      weights[threadIdx.x] = s < 0 ? clamped(s, h) : s;
      edited |= __syncthreads_or(s != 0) != 0;

      const int count = static_cast<int>(least(kThreads, e.features - chunk));
      for (int64_t i = threadIdx.x; i < e.width; i += kThreads) {
        float sum = 0;
        for (int n = 0; n < count; ++n) sum += weights[n] * e.w_dec[(chunk + n) * e.width + i];
        change[i] += sum;
      }
      __syncthreads();
    }
    if (!edited) return;

    const float scale =
        e.scale.data ? e.scale.data[share.b * e.scale.stride[0] + t * e.scale.stride[1]] : 1.f;
    for (int64_t i = threadIdx.x; i < e.width; i += kThreads) {
      T& value = x[i * e.x.stride[2]];
      value = narrow<T>(widen(value) + scale * change[i]);
    }
  }
}

}  // namespace dlmengine::cuda
