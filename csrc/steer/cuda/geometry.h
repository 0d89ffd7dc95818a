// Which kernel serves an edit, and how its blocks divide the work. No CUDA here.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "../edit.h"

namespace dlmengine::cuda {

constexpr int kLanes = 32, kWarps = 8, kThreads = kLanes * kWarps;
// A lane owns four neighbouring columns, which is one 16-byte load of weights.
constexpr int kStrip = 4 * kLanes;

// The shapes of the tiled kernel. A warp encodes 8 tokens by kEncodeRows features at a time, and
// decodes kDecodeTokens by one strip with kDecodeRows loads in flight.
//
// Few tokens: the time is memory latency, so registers go to loads in flight.
struct SmallTile {
  static constexpr int kTokens = 8, kEncodeRows = 8, kDecodeTokens = 4, kDecodeRows = 16;
  static constexpr int kBlocksPerSm = 1;
  static constexpr bool kFolds = false;
};
// Many tokens: the time is arithmetic, and a second block hides the latency. That leaves 128
// registers a thread, where decoding 16 tokens at a time spills.
struct LargeTile {
  static constexpr int kTokens = 32, kEncodeRows = 4, kDecodeTokens = 8, kDecodeRows = 4;
  static constexpr int kBlocksPerSm = 2;
  static constexpr bool kFolds = true;
};
constexpr int kFoldRows = 16;  // loads in flight while folding

constexpr int kLinearTokens = 16;  // of one warp at a time
constexpr int kLinearBlocksPerSm = 2;

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  int max_cluster;   // 1 where there are no clusters
};

enum class Path { kLinear, kSmallTile, kLargeTile, kStreamed };

// Block (b * spans + span) * slices + slice edits that span of row b's tokens, in that slice of
// the columns.
struct Geometry {
  Path path;
  bool aligned;  // whether four columns can be moved as one vector
  int64_t spans, span_tokens;
  int64_t slices, slice_columns;
  int cluster;   // blocks that add up their dot products: all of a span's slices, or 1
  int capacity;  // of the tiled kernel's list of terms
  int64_t blocks, shared_bytes;
};

namespace detail {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline bool is_aligned(const Edit& e) {
  const auto on = [](const void* p, int bytes) {
    return reinterpret_cast<uintptr_t>(p) % bytes == 0;
  };
  return e.width % 4 == 0 && e.x.stride[2] == 1 && (e.length == 1 || e.x.stride[1] % 4 == 0) &&
         (e.batch == 1 || e.x.stride[0] % 4 == 0) &&
         on(e.x.data, e.dtype == Dtype::kFloat32 ? 16 : 8) && on(e.w_enc, 16) && on(e.w_dec, 16);
}

inline void cut_columns(Geometry& g, const Edit& e, int64_t slices) {
  g.slice_columns = ceil_div(ceil_div(e.width, kStrip), slices) * kStrip;
  g.slices = ceil_div(e.width, g.slice_columns);
}

// A block pays once for its row's shifts and fold, so spans are as long as one wave of `slots`
// blocks allows. Past `most_tiles` that cost is negligible, and more blocks balance better.
inline void cut_tokens(Geometry& g, const Edit& e, int tile, int most_tiles, int64_t slots) {
  const int64_t tiles = ceil_div(e.length, tile);
  const int64_t spans = std::max(slots / (e.batch * g.slices), ceil_div(tiles, most_tiles));
  g.span_tokens = ceil_div(tiles, spans) * tile;
  g.spans = ceil_div(e.length, g.span_tokens);
  g.blocks = e.batch * g.spans * g.slices;
}

inline Geometry start(Path path, const Edit& e) {
  Geometry g{};
  g.path = path;
  g.aligned = is_aligned(e);
  g.cluster = 1;
  return g;
}

inline Geometry linear(const Edit& e, const Device& device) {
  Geometry g = start(Path::kLinear, e);
  cut_columns(g, e, ceil_div(e.width, kStrip));
  cut_tokens(g, e, kWarps * kLinearTokens, 8, kLinearBlocksPerSm * device.multiprocessors);
  g.shared_bytes = sizeof(float) * kWarps * (kStrip + kFoldRows);
  return g;
}

template <typename Tile>
Geometry tiled(Path path, const Edit& e, const Device& device, int max_cluster) {
  Geometry g = start(path, e);
  const int64_t slots = Tile::kBlocksPerSm * device.multiprocessors;
  const int64_t tiles = e.batch * ceil_div(e.length, Tile::kTokens);
  // Under two strips, a slice would spend as long summing across lanes as multiplying.
  int64_t most = ceil_div(e.width, 2 * kStrip);
  if (!e.h.data) most = std::min<int64_t>(most, max_cluster);
  // A cluster lies within one GPC, so clusters cannot fill every multiprocessor.
  cut_columns(g, e, std::clamp<int64_t>(slots * 7 / 8 / tiles, 1, most));
  cut_tokens(g, e, Tile::kTokens, 4, slots);
  if (!e.h.data) g.cluster = static_cast<int>(g.slices);

  // The layout is that of Workspace, in tiled.cuh.
  const int64_t capacity = ceil_div(e.features + Tile::kEncodeRows + kFoldRows, 4) * 4;
  const int64_t per_term = 2 + Tile::kTokens * (g.cluster > 1 ? 2 : 1);
  g.capacity = static_cast<int>(capacity);
  g.shared_bytes = sizeof(float) * (4 + capacity * per_term + (Tile::kFolds ? g.slice_columns : 0));
  return g;
}

inline Geometry streamed(const Edit& e, const Device& device) {
  Geometry g = start(Path::kStreamed, e);
  cut_columns(g, e, 1);
  cut_tokens(g, e, 1, 64, 4 * device.multiprocessors);
  g.shared_bytes = sizeof(float) * (kThreads + e.width);
  return g;
}

inline Geometry choose(const Edit& e, const Device& device) {
  if (!e.clamp) return linear(e, device);

  // Large tiles read the weights a quarter as often, but must be well filled, and many.
  Geometry g = tiled<LargeTile>(Path::kLargeTile, e, device, device.max_cluster);
  if (g.aligned && 2 * e.length > LargeTile::kTokens && 2 * g.blocks >= device.multiprocessors &&
      g.shared_bytes * LargeTile::kBlocksPerSm <= device.shared_bytes) {
    return g;
  }
  // A cluster needs a second buffer, so a list too long for it may still fit without one.
  for (int max_cluster : {device.max_cluster, 1}) {
    g = tiled<SmallTile>(Path::kSmallTile, e, device, max_cluster);
    if (g.shared_bytes <= device.shared_bytes) return g;
  }
  return streamed(e, device);
}

}  // namespace detail

// `e` has at least one token, column and feature.
inline Geometry geometry_for(const Edit& e, const Device& device) {
  const Geometry g = detail::choose(e, device);
  if (g.shared_bytes > device.shared_bytes) {
    throw std::runtime_error("this GPU's shared memory holds neither " +
                             std::to_string(e.features) + " features nor a token of width " +
                             std::to_string(e.width) + ": steer fewer features");
  }
  if (g.blocks > INT32_MAX) {
    throw std::runtime_error("x needs " + std::to_string(g.blocks) +
                             " blocks, more than one launch can have: split the batch");
  }
  return g;
}

}  // namespace dlmengine::cuda
