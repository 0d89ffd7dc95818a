// Runs each product kernel on buffers of the exact size, for the sanitizers, and prints its name
// if it agrees with a scalar sum. The inputs are integers that rounding leaves as they are.
#include <cstdio>
#include <cstring>
#include <random>

#include "../csrc/matmul/product.h"

using namespace dlmengine::matmul;

bool agrees(const Kernel& kernel, int bits, int64_t tokens, int64_t inputs, int64_t outputs,
            bool is_gated) {
  std::minstd_rand random;
  std::vector<float> x(tokens * inputs), y(tokens * outputs), bias(outputs, 3);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % inputs % kGroup ? random() % 255 - 127.f : 127;
  Product p{x.data(), y.data(), tokens, inputs, outputs, bits, {}, {}, bias.data(), {}, is_gated};
  std::vector<uint8_t> codes(p.panels() * kPanel * p.groups() * kGroup * bits / 8);
  for (uint8_t& code : codes) code = 1 + random() % 255;
  for (size_t i = 0; bits == 32 && i < codes.size(); i += 4) {
    const float weight = codes[i] - 128;
    std::memcpy(&codes[i], &weight, 4);
  }
  const std::vector<uint16_t> ones(p.panels() * kPanel * p.groups(), 0x3f80);
  p.codes = codes.data();
  p.scales = bits == 32 ? nullptr : ones.data();

  std::vector<char> scratch(kernel.scratch_bytes(p));
  kernel.round(p, scratch.data(), 0, tokens / 2);
  kernel.round(p, scratch.data(), tokens / 2, tokens);
  kernel.multiply(p, scratch.data(), 0, p.pieces() / 2);
  kernel.multiply(p, scratch.data(), p.pieces() / 2, p.pieces());

  const auto dot = [&](int64_t t, int64_t row) {
    float sum = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      const int64_t group = row / kPanel * p.groups() + i / kGroup;
      const int64_t word = group * bits + (bits == 32 ? i : i / 4) % bits;
      const uint8_t* at = &codes[(word * kPanel + row % kPanel) * 4];
      const int byte = at[i % 4];
      float weight = bits == 8 ? byte - 128 : (i % kGroup < 16 ? byte & 15 : byte >> 4) - 8;
      if (bits == 32) std::memcpy(&weight, at, 4);
      sum += x[t * inputs + i] * weight;
    }
    return sum;
  };
  constexpr int kHalf = kPanel / 2;
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t i = 0; i < outputs; ++i) {
      const int64_t gate = i + i / kHalf * kHalf;
      const float expected = is_gated ? (dot(t, gate) + 3) * dot(t, gate + kHalf) : dot(t, i) + 3;
      if (y[t * outputs + i] != expected) return false;
    }
  }
  return true;
}

int main() {
  for (const Kernel& kernel : kernels()) {
    bool good = true;
    for (int bits : {32, 8, 4}) {
      good &= agrees(kernel, bits, 13, 801, 580, false);  // several bands and chunks
      for (int tokens : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 385}) {
        for (bool is_gated : {false, true}) {
          good &= agrees(kernel, bits, tokens, 1, 1, is_gated) &&
                  agrees(kernel, bits, tokens, 64, 32, is_gated) &&
                  agrees(kernel, bits, tokens, 67, 97, is_gated);
        }
      }
    }
    if (good) std::puts(kernel.name);
  }
}
