// Runs each product kernel on buffers of the exact size, for the sanitizers, and prints its name
// if its packing, rounding and product come near the sum of the floats.
#include <cmath>
#include <cstdio>
#include <random>

#include "../csrc/matmul/product.h"

using namespace dlmengine::matmul;

bool agrees(const Kernel& kernel, int bits, int64_t tokens, int64_t inputs, int64_t outputs,
            bool is_gated) {
  std::minstd_rand random;
  const auto noise = [&](int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = random() % 201 / 100.f - 1;
    return values;
  };
  constexpr int kHalf = kPanel / 2;
  const int64_t rows = is_gated ? (outputs + kHalf - 1) / kHalf * kPanel : outputs;
  const std::vector<float> x = noise(tokens * inputs), matrix = noise(rows * inputs);
  const std::vector<float> residual = noise(tokens * outputs), bias(outputs, 3), gains(inputs, -1);
  Matrix w{rows, inputs, bits, nullptr, nullptr, bits == 32 ? nullptr : gains.data()};
  std::vector<uint8_t> codes(w.panels() * w.panel_bytes());
  std::vector<float> y(tokens * outputs), scales(bits == 32 ? 0 : w.panels() * 2 * kPanel);
  w.codes = codes.data(), w.scales = scales.data();
  kernel.pack(matrix.data(), w, 0, w.panels() / 2);
  kernel.pack(matrix.data(), w, w.panels() / 2, w.panels());

  std::vector<float> last(inputs);
  kernel.unpack_row(w, rows - 1, last.data());
  for (int64_t i = 0; i < inputs; ++i) {
    if (!(std::abs(last[i] - matrix[(rows - 1) * inputs + i]) < 0.15)) return false;
  }

  const Product p{x.data(), y.data(), tokens, outputs, w, bias.data(), residual.data(), {},
                  is_gated};
  std::vector<char> scratch(kernel.scratch_bytes(p));
  kernel.round(p, scratch.data(), 0, tokens / 2);
  kernel.round(p, scratch.data(), tokens / 2, tokens);
  kernel.multiply(p, scratch.data(), 0, p.pieces() / 2);
  kernel.multiply(p, scratch.data(), p.pieces() / 2, p.pieces());

  const auto dot = [&](int64_t t, int64_t row) {
    double sum = 0;
    for (int64_t i = 0; i < inputs; ++i) sum += x[t * inputs + i] * matrix[row * inputs + i];
    return sum;
  };
  double error = 0, size = 0;
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t i = 0; i < outputs; ++i) {
      const int64_t gate = i + i / kHalf * kHalf;
      const double expected = is_gated ? (dot(t, gate) + 3) * dot(t, gate + kHalf) : dot(t, i) + 3;
      error += std::pow(y[t * outputs + i] - residual[t * outputs + i] - expected, 2);
      size += expected * expected;
    }
  }
  return std::sqrt(error) <= std::sqrt(size) * (bits == 32 ? 1e-5 : bits == 8 ? 0.02 : 0.1);
}

int main() {
  for (const Kernel& kernel : kernels()) {
    bool good = true;
    for (int bits : {32, 8, 5}) {
      good &= agrees(kernel, bits, 13, 801, 420, false);  // several bands and chunks
      good &= agrees(kernel, bits, 3, 2048, 33, false);   // every stage of the rotation
      for (int tokens : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 17, 150}) {
        for (bool is_gated : {false, true}) {
          good &= agrees(kernel, bits, tokens, 1, 1, is_gated) &&
                  agrees(kernel, bits, tokens, 64, 32, is_gated) &&
                  agrees(kernel, bits, tokens, 67, 49, is_gated);
        }
      }
    }
    if (good) std::puts(kernel.name);
  }
}
