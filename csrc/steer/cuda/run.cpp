// Puts the launch on the tensor's device and on torch's current stream.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/headeronly/util/Exception.h>

#include "launch.h"

namespace dlmengine {
namespace {

using GetStream = AOTITorchError (*)(int32_t device, void** stream);

// Linking to this function would keep the extension from loading beside a CPU-only torch.
GetStream find_get_stream() {
  void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  STD_TORCH_CHECK(library, "dlmengine's CUDA kernel needs a CUDA build of torch");
  void* const function = dlsym(library, "aoti_torch_get_current_cuda_stream");
  STD_TORCH_CHECK(function, "libtorch_cuda.so lacks aoti_torch_get_current_cuda_stream");
  return reinterpret_cast<GetStream>(function);
}

}  // namespace

void run_cuda(const Edit& edit, int device) {
  static const GetStream get_stream = find_get_stream();
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  STD_TORCH_CHECK(get_stream(device, &stream) == AOTI_TORCH_SUCCESS,
                  "torch gave no current stream for cuda:", device);
  cuda::launch(edit, device, stream);
}

}  // namespace dlmengine
