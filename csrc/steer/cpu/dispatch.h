#pragma once

#include <string>
#include <vector>

namespace dlmengine {

// The instruction sets that this CPU runs, fastest first.
std::vector<std::string> cpu_kernels();
std::string cpu_kernel();
// Lets tests and benchmarks reach the slower paths.
void use_cpu_kernel(const std::string& name);

}  // namespace dlmengine
