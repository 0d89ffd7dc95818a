// Launches one kernel. Nothing here allocates on the device or waits for it, so a graph can
// capture the call.
#include "launch.h"

#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>

#include "kernels.cuh"

namespace dlmengine::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;  // a kernel must opt in to more
constexpr int kPortableCluster = 8;

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  std::string message =
      std::string("CUDA error while ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += ". Reinstall dlmengine with this GPU in TORCH_CUDA_ARCH_LIST";
  } else if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Update the driver, or reinstall dlmengine with an nvcc no newer than it";
  }
  throw std::runtime_error(message);
}

Device query(int index) {
  const auto attribute = [index](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index), "querying the device");
    return value;
  };
  // A GPU with clusters may be running PTX that was compiled for one without.
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, tiled_kernel<float, true, SmallTile>), "loading the kernel");
  const bool clusters = code.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch);
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), clusters ? kPortableCluster : 1};
}

const Device& device_at(int index) {
  thread_local std::map<int, Device> known;
  auto found = known.find(index);
  if (found == known.end()) found = known.emplace(index, query(index)).first;
  return found->second;
}

}  // namespace

void launch(const Edit& edit, int index, void* stream) {
  // This copy of the runtime is not torch's, and a new thread may have no context yet.
  check(cudaSetDevice(index), "selecting the device");
  const Device& device = device_at(index);
  const Geometry g = geometry_for(edit, device);
  const Kernel kernel = kernel_for(edit.dtype, g);
  if (g.shared_bytes > kDefaultSharedBytes) {
    // Always the device's limit, so that no thread lowers it under another's launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.shared_bytes),
          "reserving shared memory");
  }

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim.x = static_cast<unsigned>(g.cluster);
  cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(g.blocks));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = static_cast<size_t>(g.shared_bytes);
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &cluster;
  config.numAttrs = g.cluster > 1 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, edit, g), "launching the steering kernel");
}

}  // namespace dlmengine::cuda
