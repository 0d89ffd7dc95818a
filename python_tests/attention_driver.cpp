// Runs each attention kernel on buffers of the exact size, for the sanitizers, and prints its name
// if it agrees with scalar sums.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "../csrc/attention/attention.h"

using namespace dlmengine::attention;

std::minstd_rand generator;

std::vector<float> noise(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = generator() % 2001 / 1000.f - 1;
  return values;
}

bool attends(const Kernel& kernel, int64_t tokens, int64_t keys, int64_t size) {
  constexpr int64_t kHeads = 4, kKeyHeads = 2, kShared = kHeads / kKeyHeads;
  const auto q = noise(tokens * kHeads * size), k = noise(keys * kKeyHeads * size);
  const auto v = noise(k.size());
  std::vector<float> y(q.size(), NAN);
  std::vector<int64_t> slots(keys);
  std::iota(slots.rbegin(), slots.rend(), 0);
  std::vector<Range> seen(tokens, {0, keys});
  for (int64_t t = 1; t < tokens; t += 1 + t % 7) {
    seen[t].end = generator() % (keys + 1);
    seen[t].begin = generator() % (seen[t].end + 1);
  }
  const auto heads = [&](auto& of, int64_t count) { return Heads{of.data(), count * size, size}; };
  const Attention a{heads(q, kHeads), heads(k, kKeyHeads), heads(v, kKeyHeads), y.data(), kHeads,
                    kKeyHeads,        size,                0.5f,                seen.data()};
  for (int64_t head = 0; head < kKeyHeads; ++head) {
    for (Range rows : {Range{0, 1}, Range{1, tokens * kShared}}) {
      for (; rows.size() > 0; rows.begin += kMostRows) {
        const Range some{rows.begin, std::min(rows.begin + kMostRows, rows.end)};
        std::vector<float> scratch(a.scratch_floats(some.size()), NAN);
        kernel.attend(a, {slots.data(), head, some}, scratch.data());
      }
    }
  }

  for (int64_t row = 0; row < tokens * kHeads; ++row) {
    const int64_t token = row / kHeads, head = row % kHeads / kShared;
    std::vector<double> mixed(size);
    double total = 1e-30;
    for (int64_t key = seen[token].begin; key < seen[token].end; ++key) {
      const float *query = &q[row * size], *value = a.v.at(slots[key], head);
      const double score = std::inner_product(query, query + size, a.k.at(slots[key], head), 0.0);
      const double weight = std::exp(a.scale * score);
      for (int64_t i = 0; i < size; ++i) mixed[i] += weight * value[i];
      total += weight;
    }
    for (int64_t i = 0; i < size; ++i) {
      if (!(std::abs(y[row * size + i] - mixed[i] / total) < 1e-5)) return false;
    }
  }
  return true;
}

bool multiplies(const Kernel& kernel, int64_t tokens, int64_t inputs, int64_t outputs,
                bool is_transposed) {
  const auto x = noise(tokens * inputs), w = noise(inputs * outputs);
  std::vector<float> y(tokens * outputs, NAN);
  kernel.multiply({x.data(), w.data(), y.data(), inputs, outputs, is_transposed}, {0, tokens},
                  {0, outputs});
  for (int64_t n = 0; n < tokens * outputs; ++n) {
    const int64_t t = n / outputs, j = n % outputs;
    double sum = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      sum += x[t * inputs + i] * w[is_transposed ? i * outputs + j : j * inputs + i];
    }
    if (!(std::abs(y[n] - sum) < 1e-4)) return false;
  }
  return true;
}

int main() {
  for (const Kernel& kernel : kernels()) {
    bool good = attends(kernel, kMostRows / 2 + 5, 2 * kKeys + 3, 5);
    for (int size : {1, 19, 32, 33}) {
      for (int tokens : {1, 2, 3, 4, 9}) {
        for (int keys : {1, 17, kKeys, kKeys + 1}) good &= attends(kernel, tokens, keys, size);
      }
      for (bool is_transposed : {false, true}) {
        good &= multiplies(kernel, 11, 256 + size, size, is_transposed) &&
                multiplies(kernel, kMostRows, size, 35, is_transposed);
      }
    }
    if (good) std::puts(kernel.name);
  }
}
