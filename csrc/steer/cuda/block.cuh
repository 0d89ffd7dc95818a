// A block's shared memory and its cluster: all that the kernels use beyond CUDA's built-in names.
#pragma once

// A host build brings its own versions of these.
#ifdef __CUDACC__
#include <cooperative_groups.h>

namespace dlmengine::cuda {

__device__ inline float* shared_memory() {
  extern __shared__ float4 memory[];
  return reinterpret_cast<float*>(memory);
}

#if __CUDA_ARCH__ >= 900
__device__ inline void cluster_sync() { cooperative_groups::this_cluster().sync(); }

// The same place in the shared memory of another block of the cluster.
__device__ inline const float* cluster_peer(float* mine, int rank) {
  return cooperative_groups::this_cluster().map_shared_rank(mine, rank);
}
#else
// The launcher forms no cluster for code that was compiled without them.
__device__ inline void cluster_sync() { __trap(); }
__device__ inline const float* cluster_peer(float* mine, int) { return mine; }
#endif

}  // namespace dlmengine::cuda
#endif
