// The CPU kernel. kernels.cpp includes it once for each instruction set, after vectors.h and:
//
//   kTokens       the height of a register tile, whose width is two vectors
//   kFloatTokens  the same for float weights
//   Code, kBias   a rounded input is held as Code(input + kBias)
//   Dot           adds, in each lane, the products of four weights with the same four inputs
//   levels(i)     kLevels[i], in each byte

constexpr int kVectors = 2, kWidth = kVectors * kLanes;

// The weights to ask for while computing: `lines` cache lines at each step.
struct Prefetch {
  const uint8_t *next, *end;
  int lines;
  bool is_passing = false;  // whether they should leave the caches as they found them

  void advance() {
    for (int i = 0; i < lines && next < end; ++i, next += kLine) {
      is_passing ? __builtin_prefetch(next, 0, 0) : __builtin_prefetch(next, 0, 2);
    }
  }
};

using Sums = float (*)[kPanel];  // a row for each token

inline Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kGelu: return x * normal_cdf(x);
    case Activation::kGeluTanh: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::kSilu: return x * sigmoid(x);
    default: return x;
  }
}

// Whole panels take the first branch, whose size the compiler knows.
template <int N>
inline void copy_some(const float* from, int64_t count, float* to) {
  if (count >= N) {
    std::memcpy(to, from, N * sizeof(float));
  } else {
    std::copy_n(from, count, to);
  }
}

// N outputs of each token: a whole panel's, or half as many if one half gates the other.
template <int N>
void write(const Product& p, Sums sums, int64_t token, int count, int64_t panel) {
  const int64_t first = panel * N, left = p.outputs - first;
  float bias[N] = {}, residual[N] = {};
  if (p.bias) copy_some<N>(p.bias + first, left, bias);
  for (int t = 0; t < count; ++t) {
    const int64_t at = (token + t) * p.outputs + first;
    if (p.residual) copy_some<N>(p.residual + at, left, residual);
    for (int i = 0; i < N; i += kLanes) {
      Floats y = activate(load<Floats>(sums[t] + i) + load<Floats>(bias + i), p.activation);
      if constexpr (N < kPanel) y *= load<Floats>(sums[t] + N + i);
      store(sums[t] + i, y + load<Floats>(residual + i));
    }
    copy_some<N>(sums[t], left, p.y + at);
  }
}

inline void finish(const Product& p, Sums sums, int64_t token, int count, int64_t panel) {
  (p.is_gated ? write<kPanel / 2> : write<kPanel>)(p, sums, token, count, panel);
}

// Both kinds of scratch memory hold [tiles, groups, height] groups of inputs.
template <typename T, int Height>
T* first_group(T* scratch, const Product& p, int64_t token) {
  return scratch + (token / Height * Height * p.w.groups() + token % Height) * kGroup;
}

template <typename T, int Height>
int64_t bytes_of_groups(const Product& p) {
  return (p.tokens + Height - 1) / Height * Height * p.w.padded() * sizeof(T);
}

#include "rounding.h"
// These two use it.
#include "floats.h"
#include "integers.h"

int64_t scratch_bytes(const Product& p) {
  if (p.w.bits == 32) return bytes_of_groups<float, kFloatTokens>(p);
  return bytes_of_groups<Code, kTokens>(p) + p.tokens * sizeof(float);
}

void round(const Product& p, void* scratch, int64_t begin, int64_t end) {
  if (p.w.bits == 32) return copy_tokens(p, static_cast<float*>(scratch), begin, end);
  round_tokens(p, static_cast<Code*>(scratch), begin, end);
}

void multiply(const Product& p, const void* x, int64_t begin, int64_t end) {
  const int64_t panels = p.w.panels();
  for (int64_t block = begin / panels; block * panels < end; ++block) {
    const int64_t first = block * p.block(), last = std::min(first + p.block(), p.tokens);
    const int64_t from = std::max<int64_t>(begin - block * panels, 0);
    const int64_t to = std::min(end - block * panels, panels);
    if (p.w.bits == 32) multiply_floats(p, static_cast<const float*>(x), first, last, from, to);
    if (p.w.bits == 8) multiply_integers<8>(p, static_cast<const Code*>(x), first, last, from, to);
    if (p.w.bits == 5) multiply_integers<5>(p, static_cast<const Code*>(x), first, last, from, to);
  }
}
