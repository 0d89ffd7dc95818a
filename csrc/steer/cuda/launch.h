// The line between torch and nvcc: neither side includes the other's headers.
#pragma once

#include "../edit.h"

namespace dlmengine::cuda {

// Leaves `device` current. `stream` is a cudaStream_t. Throws if the launch is refused.
void launch(const Edit& edit, int device, void* stream);

}  // namespace dlmengine::cuda
