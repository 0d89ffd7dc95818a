// What Python may ask of the build. No tensor crosses here, so no libtorch_python is needed.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "attention/attention.h"
#include "matmul/product.h"
#include "steer/cpu/dispatch.h"

// setup.py gives the architectures of a CUDA build.
#ifndef DLMENGINE_CUDA_ARCHS
#define DLMENGINE_CUDA_ARCHS ""
#endif

template <typename Kernel>
std::vector<std::string> names_of(const std::vector<Kernel>& kernels) {
  std::vector<std::string> names;
  for (const Kernel& kernel : kernels) names.emplace_back(kernel.name);
  return names;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("cpu_kernels", &dlmengine::cpu_kernels);
  m.def("cpu_kernel", &dlmengine::cpu_kernel);
  m.def("use_cpu_kernel", &dlmengine::use_cpu_kernel);
  m.def("product_kernels", [] { return names_of(dlmengine::matmul::kernels()); });
  m.def("attention_kernels", [] { return names_of(dlmengine::attention::kernels()); });
  const auto& levels = dlmengine::matmul::kLevels;
  m.attr("levels") = std::vector<int>(std::begin(levels), std::end(levels));
  m.attr("cuda_archs") = DLMENGINE_CUDA_ARCHS;
  m.attr("compiler") = __VERSION__;
}
