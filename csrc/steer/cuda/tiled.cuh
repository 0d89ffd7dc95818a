// The clamped edit, as two small matrix products for each tile of tokens: encode the features with
// s < 0, then decode. Lanes lie along the width, so every access to x and the weights is coalesced.
//
// With few tokens the time is what one multiprocessor takes to read the weights. The blocks of a
// cluster then take a slice of the columns each, and add up their parts of the dot products.
#pragma once

#include "access.cuh"

namespace dlmengine::cuda {

// A block's shared memory. A term is a feature with s != 0; the lowered ones (s < 0) come first.
// Both kinds are followed by terms of weight zero, so that unrolled loops need no remainder.
template <typename Tile>
struct Workspace {
  int* ends;       // of the lowered terms with their padding, and of all terms
  int* feature;    // [capacity]
  float* shift;    // [capacity]
  float* weight;   // [capacity, kTokens]: what each token takes of each decoder row
  float* partial;  // [capacity, kTokens]: dot products over this block's columns
  float* fold;     // [slice_columns]: the raised terms' sum, if Tile::kFolds

  __device__ explicit Workspace(const Geometry& g) {
    ends = reinterpret_cast<int*>(shared_memory());
    feature = ends + 4;
    shift = shared_memory() + 4 + g.capacity;
    weight = shift + g.capacity;
    partial = g.cluster > 1 ? weight + g.capacity * Tile::kTokens : weight;
    fold = partial + g.capacity * Tile::kTokens;
  }
};

// Lists the terms in the order of their features, so that results do not vary between runs.
template <typename Tile>
__device__ inline void list_terms(const Edit& e, const Geometry& g, const float* strengths,
                                  const Workspace<Tile>& ws) {
  const int features = static_cast<int>(e.features);
  float* const unsorted = ws.weight;
  for (int j = threadIdx.x; j < g.capacity; j += kThreads) {
    if (j < features) unsorted[j] = shift_of(e, strengths, j);
    ws.feature[j] = 0;
    ws.shift[j] = 0;
  }
  __syncthreads();

  if (warp_id() == 0) {
    const auto append = [&](int end, bool lowered) {
      for (int base = 0; base < features; base += kLanes) {
        const int j = base + lane_id();
        const float s = j < features ? unsorted[j] : 0;
        const bool taken = s != 0 && (s < 0) == lowered;
        const unsigned takers = __ballot_sync(kAllLanes, taken);
        if (taken) {
          const int term = end + __popc(takers & ((1u << lane_id()) - 1));
          ws.feature[term] = j;
          ws.shift[term] = s;
        }
        end += __popc(takers);
      }
      return end;
    };
    constexpr int kRows = Tile::kEncodeRows;
    const int lowered = (append(0, true) + kRows - 1) / kRows * kRows;
    const int terms = append(lowered, false);
    if (lane_id() == 0) {
      ws.ends[0] = lowered;
      ws.ends[1] = terms;
    }
  }
  __syncthreads();
}

// Returns to lane n the warp's total of v[n], n < 32. Each exchange halves the values that a lane
// holds, which takes 31 shuffles where 32 separate sums would take 160.
template <int kHalf = kLanes / 2>
__device__ __forceinline__ float sum_across_lanes(float* v) {
  const bool upper = lane_id() & kHalf;
#pragma unroll
  for (int n = 0; n < kHalf; ++n) {
    const float low = v[n], high = v[n + kHalf];
    v[n] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kHalf);
  }
  if constexpr (kHalf > 1) {
    return sum_across_lanes<kHalf / 2>(v);
  } else {
    return v[0];
  }
}

// partial[term, n] = x[first + n] . w_enc[term], over this block's columns.
template <typename T, bool kAligned, typename Tile>
__device__ __forceinline__ void encode(const Edit& e, const Share& share, int64_t first,
                                       int lowered, const Workspace<Tile>& ws) {
  constexpr int kRows = Tile::kEncodeRows, kGroup = 8, kGroups = Tile::kTokens / kGroup;
  static_assert(kWarps % kGroups == 0 && kRows * kGroup % kLanes == 0);
  const int token = warp_id() % kGroups * kGroup;
  const int present = static_cast<int>(share.end_token - first) - token;
  if (present <= 0) return;
  // The last token stands in for those past the end.
  const T* states[kGroup] = {state_of<T>(e, share.b, first + token)};
#pragma unroll
  for (int n = 1; n < kGroup; ++n) states[n] = states[n - 1] + (n < present ? e.x.stride[1] : 0);

  for (int term = warp_id() / kGroups * kRows; term < lowered; term += kWarps / kGroups * kRows) {
    const float* rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = e.w_enc + ws.feature[term + r] * e.width;

    float dot[kRows * kGroup] = {};
#pragma unroll 1
    for (int64_t i = share.first_column + 4 * lane_id(); i < share.end_column; i += kStrip) {
      Quad<float> w[kRows];
      Quad<T> x[kGroup];
#pragma unroll
      for (int r = 0; r < kRows; ++r) w[r] = load_quad<kAligned>(rows[r], i, e.width);
#pragma unroll
      for (int n = 0; n < kGroup; ++n) {
        x[n] = load_quad<kAligned>(states[n], i, e.width, e.x.stride[2]);
      }
#pragma unroll
      for (int n = 0; n < kGroup; ++n) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const float value = widen(x[n].at[c]);
#pragma unroll
          for (int r = 0; r < kRows; ++r) dot[r * kGroup + n] += value * w[r].at[c];
        }
      }
    }
#pragma unroll
    for (int base = 0; base < kRows * kGroup; base += kLanes) {
      const int k = base + lane_id();
      ws.partial[(term + k / kGroup) * Tile::kTokens + token + k % kGroup] =
          sum_across_lanes(dot + base);
    }
  }
}

// weight[term, n] = max(s, -relu(h)), for the lowered terms.
template <typename Tile>
__device__ __forceinline__ void clamp_terms(const Edit& e, const Geometry& g, const Share& share,
                                            int64_t first, int lowered, const Workspace<Tile>& ws) {
#pragma unroll 1
  for (int k = threadIdx.x; k < lowered * Tile::kTokens; k += kThreads) {
    const int term = k / Tile::kTokens, feature = ws.feature[term];
    const int64_t t = first + k % Tile::kTokens;
    float h;
    if (t >= share.end_token) {
      h = 0;
    } else if (e.h.data) {
      h = activation_of(e, share.b, t, feature);
    } else if (g.cluster == 1) {
      h = e.b_enc[feature] + ws.partial[k];
    } else {
      // Every block adds in the same order, so all of a token's columns get the same weight.
      h = e.b_enc[feature];
#pragma unroll 4
      for (int rank = 0; rank < g.cluster; ++rank) h += *cluster_peer(ws.partial + k, rank);
    }
    ws.weight[k] = clamped(ws.shift[term], h);
  }
}

// Columns [i, i + 4) of the decoder rows of N terms, all loaded before any is used.
template <bool kAligned, int N>
__device__ __forceinline__ void load_decoder(const Edit& e, const int* feature, int64_t i,
                                             Quad<float> (&rows)[N]) {
#pragma unroll
  for (int r = 0; r < N; ++r) {
    rows[r] = load_quad<kAligned>(e.w_dec + feature[r] * e.width, i, e.width);
  }
}

// The clamp cannot reach a raised term, so its weight is s for every token. A block with many
// tokens sums these terms once; one with few leaves them to decode, which saves it a pass.
template <bool kAligned, typename Tile>
__device__ __forceinline__ void prepare_raised(const Edit& e, const Geometry& g, const Share& share,
                                               int lowered, int terms, const Workspace<Tile>& ws) {
  if constexpr (Tile::kFolds) {
    for (int at = 4 * threadIdx.x; share.first_column + at < share.end_column; at += 4 * kThreads) {
      Quad<float> sum = {};
#pragma unroll 1
      for (int term = lowered; term < terms; term += kFoldRows) {
        Quad<float> rows[kFoldRows];
        load_decoder<kAligned>(e, ws.feature + term, share.first_column + at, rows);
#pragma unroll
        for (int r = 0; r < kFoldRows; ++r) add_scaled(sum, ws.shift[term + r], rows[r]);
      }
      *reinterpret_cast<Quad<float>*>(ws.fold + at) = sum;
    }
  } else {
    constexpr int kTokens = Tile::kTokens;
    for (int k = lowered * kTokens + threadIdx.x; k < g.capacity * kTokens; k += kThreads) {
      ws.weight[k] = ws.shift[k / kTokens];
    }
  }
}

// x[first + n] += scale * (fold + sum of weight[term, n] * w_dec[term]), over this block's columns.
template <typename T, bool kAligned, typename Tile>
__device__ __forceinline__ void decode(const Edit& e, const Share& share, int64_t first,
                                       unsigned live, int terms, const Workspace<Tile>& ws) {
  constexpr int kRows = Tile::kDecodeRows, kGroup = Tile::kDecodeTokens;
  constexpr int kGroups = Tile::kTokens / kGroup;
  static_assert(kWarps % kGroups == 0 && kGroup % 4 == 0);
  static_assert(Tile::kFolds ? Tile::kEncodeRows % kRows == 0 : kRows <= kFoldRows,
                "a step past the last term must find only padding");

  // One loop over groups and strips: were the group fixed, the compiler would hoist the addresses
  // of all its tokens, and spill them.
  for (uint64_t task = warp_id();; task += kWarps) {
    const int token = task % kGroups * kGroup;
    const int64_t i = share.first_column + task / kGroups * kStrip + 4 * lane_id();
    const unsigned group = live >> token & ((1u << kGroup) - 1);
    if (i >= share.end_column || !group) return;

    Quad<float> start = {};
    if constexpr (Tile::kFolds) {
      start = *reinterpret_cast<const Quad<float>*>(ws.fold + (i - share.first_column));
    }
    Quad<float> sum[kGroup];
#pragma unroll
    for (int n = 0; n < kGroup; ++n) sum[n] = start;

#pragma unroll 1
    for (int term = 0; term < terms; term += kRows) {
      Quad<float> rows[kRows];
      load_decoder<kAligned>(e, ws.feature + term, i, rows);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float* const weights = ws.weight + (term + r) * Tile::kTokens + token;
#pragma unroll
        for (int n = 0; n < kGroup; n += 4) {
          const Quad<float> four = *reinterpret_cast<const Quad<float>*>(weights + n);
#pragma unroll
          for (int k = 0; k < 4; ++k) add_scaled(sum[n + k], four.at[k], rows[r]);
        }
      }
    }
    add_to_tokens<T, kAligned, kGroup, 4>(e, share.b, first + token, group, i,
                                          [&](int n) { return sum[n]; });
  }
}

// Each branch around a barrier depends only on the row and the tile, which a cluster has in common.
template <typename T, bool kAligned, typename Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocksPerSm)
    tiled_kernel(const Edit e, const Geometry g) {
  const Share share = share_of_block(e, g);
  const float* const strengths = strengths_of(e, share.b);
  if (!strengths) return;
  const Workspace<Tile> ws(g);
  list_terms(e, g, strengths, ws);
  const int lowered = ws.ends[0], terms = ws.ends[1];
  if (terms == 0) return;
  prepare_raised<kAligned>(e, g, share, lowered, terms, ws);

  const auto sync_slices = [&] { g.cluster > 1 ? cluster_sync() : __syncthreads(); };
  for (int64_t first = share.first_token; first < share.end_token; first += Tile::kTokens) {
    const unsigned live = live_tokens(e, share, first, Tile::kTokens);
    if (!live) continue;
    if (!e.h.data) {
      encode<T, kAligned>(e, share, first, lowered, ws);
      sync_slices();
    }
    clamp_terms(e, g, share, first, lowered, ws);
    sync_slices();  // also keeps a block from exiting while its peers read its shared memory
    decode<T, kAligned>(e, share, first, live, Tile::kFolds ? lowered : terms, ws);
    __syncthreads();
  }
}

}  // namespace dlmengine::cuda
