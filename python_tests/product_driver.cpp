// Runs each product kernel on buffers of the exact size, for the sanitizers, and prints its name
// if it agrees with a scalar sum. The inputs are integers that rounding leaves as they are.
#include <cstdio>
#include <random>

#include "../csrc/matmul/product.h"

using namespace dlmengine::matmul;

bool agrees(const Kernel& kernel, int bits, int64_t tokens, int64_t inputs, int64_t outputs) {
  std::minstd_rand random;
  std::vector<float> x(tokens * inputs), y(tokens * outputs), bias(outputs, 3);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % inputs % kGroup ? random() % 255 - 127.f : 127;
  Product p{x.data(), y.data(), tokens, inputs, outputs, bits, {}, {}, bias.data(), {}};
  std::vector<uint8_t> codes(p.panels() * kPanel * p.groups() * kGroup * bits / 8);
  for (uint8_t& code : codes) code = 1 + random() % 255;
  const std::vector<uint16_t> ones(p.panels() * kPanel * p.groups(), 0x3f80);
  p.codes = codes.data();
  p.scales = ones.data();

  std::vector<char> scratch(kernel.scratch_bytes(p));
  kernel.round(p, scratch.data(), 0, tokens / 2);
  kernel.round(p, scratch.data(), tokens / 2, tokens);
  kernel.multiply(p, scratch.data(), 0, p.panels() / 2);
  kernel.multiply(p, scratch.data(), p.panels() / 2, p.panels());

  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t row = 0; row < outputs; ++row) {
      float sum = 3;
      for (int64_t i = 0; i < inputs; ++i) {
        const int64_t word = (row / kPanel * p.groups() + i / kGroup) * bits + i / 4 % bits;
        const int byte = codes[(word * kPanel + row % kPanel) * 4 + i % 4];
        const int weight = bits == 8 ? byte - 128 : (i % kGroup < 16 ? byte & 15 : byte >> 4) - 8;
        sum += x[t * inputs + i] * weight;
      }
      if (y[t * outputs + row] != sum) return false;
    }
  }
  return true;
}

int main() {
  for (const Kernel& kernel : kernels()) {
    bool good = true;
    for (int bits : {8, 4}) {
      for (int tokens : {0, 1, 2, 3, 4, 5, 6, 7, 385}) {
        good &= agrees(kernel, bits, tokens, 1, 1) && agrees(kernel, bits, tokens, 64, 32) &&
                agrees(kernel, bits, tokens, 67, 97);
      }
    }
    if (good) std::puts(kernel.name);
  }
}
