// Every kernel that is compiled, and which one a geometry asks for.
#pragma once

#include "linear.cuh"
#include "streamed.cuh"
#include "tiled.cuh"

namespace dlmengine::cuda {

using Kernel = void (*)(Edit, Geometry);

template <typename T>
Kernel kernel_for(const Geometry& g) {
  if (g.path == Path::kStreamed) return streamed_kernel<T>;
  if (g.path == Path::kLargeTile) return tiled_kernel<T, true, LargeTile>;
  if (g.path == Path::kLinear) return g.aligned ? linear_kernel<T, true> : linear_kernel<T, false>;
  return g.aligned ? tiled_kernel<T, true, SmallTile> : tiled_kernel<T, false, SmallTile>;
}

inline Kernel kernel_for(Dtype dtype, const Geometry& g) {
  if (dtype == Dtype::kBFloat16) return kernel_for<__nv_bfloat16>(g);
  if (dtype == Dtype::kFloat16) return kernel_for<__half>(g);
  return kernel_for<float>(g);
}

}  // namespace dlmengine::cuda
