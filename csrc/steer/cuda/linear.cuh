// The edit without a clamp: one vector for each row, added to all its tokens.
//
// A block takes one strip of columns, so it folds only that strip of the decoder, and spreads the
// cost over as many tokens as the grid allows.
#pragma once

#include "access.cuh"

namespace dlmengine::cuda {

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, kLinearBlocksPerSm)
    linear_kernel(const Edit e, const Geometry g) {
  constexpr int kChunk = kWarps * kFoldRows;
  auto* const parts = reinterpret_cast<Quad<float>*>(shared_memory());  // [kWarps, kLanes]
  float* const shifts = shared_memory() + kWarps * kStrip;              // [kChunk]

  const Share share = share_of_block(e, g);
  const float* const strengths = strengths_of(e, share.b);
  if (!strengths) return;
  const int64_t i = share.first_column + 4 * lane_id();
  const bool has_columns = i < share.end_column;

  // The warps divide the features, so that 128 of them cost one trip to memory.
  Quad<float> part = {};
  bool edited = false;
  for (int64_t chunk = 0; chunk < e.features; chunk += kChunk) {
    const int mine = warp_id() * kFoldRows;
    Quad<float> rows[kFoldRows] = {};
#pragma unroll
    for (int n = 0; n < kFoldRows; ++n) {
      const int64_t j = chunk + mine + n;
      if (has_columns && j < e.features) {
        rows[n] = load_quad<kAligned>(e.w_dec + j * e.width, i, e.width);
      }
    }
    float s = 0;
    if (threadIdx.x < kChunk) {
      if (chunk + threadIdx.x < e.features) s = shift_of(e, strengths, chunk + threadIdx.x);
      shifts[threadIdx.x] = s;
    }
    edited |= __syncthreads_or(s != 0) != 0;
#pragma unroll
    for (int n = 0; n < kFoldRows; ++n) add_scaled(part, shifts[mine + n], rows[n]);
    parts[threadIdx.x] = part;
    __syncthreads();
  }
  if (!edited) return;

  Quad<float> fold = {};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) add_scaled(fold, 1, parts[warp * kLanes + lane_id()]);

  constexpr int kInFlight = kAligned ? kLinearTokens * 2 / sizeof(T) : 4;  // 128 bytes a lane
  for (int64_t first = share.first_token + warp_id() * kLinearTokens; first < share.end_token;
       first += kWarps * kLinearTokens) {
    const unsigned live = live_tokens(e, share, first, kLinearTokens);
    add_to_tokens<T, kAligned, kLinearTokens, kInFlight>(e, share.b, first, has_columns ? live : 0,
                                                         i, [&](int) { return fold; });
  }
}

}  // namespace dlmengine::cuda
