// One product with packed weights, as plain pointers: all that a kernel knows of torch.
//
//   y = activation(rounded(x) W^T + bias)
//
// Each group of kGroup inputs has a scale of its own, in every token and in every row of W. A
// group's products are summed exactly, and the groups in order in float32, so a token's result
// depends neither on the other tokens nor on the number of threads.
#pragma once

#include <cstdint>
#include <vector>

namespace dlmengine::matmul {

constexpr int kGroup = 32;
constexpr int kPanel = 32;  // rows of W that are stored interleaved
constexpr int kBlock = 144;      // the most tokens that share one pass over the weights
constexpr int kTileTokens = 12;  // a multiple of every register tile's height

enum class Activation { kNone, kGelu, kGeluTanh, kSilu };

struct Product {
  const float* x;  // [tokens, inputs]
  float* y;        // [tokens, outputs]
  int64_t tokens, inputs, outputs;

  // W = (code - 2^(bits - 1)) * scale, padded to whole panels and groups. A 32-bit word holds four
  // neighbouring inputs. With 4 bits, its high nibbles hold the four that lie half a group later.
  // With 32 it is one float, there are no scales, and x is not rounded.
  int bits;
  const uint8_t* codes;    // [panels, groups, kGroup * bits / 32, kPanel, 4]; never 0 in 8 bits
  const uint16_t* scales;  // [panels, groups, kPanel], bfloat16

  const float* bias;  // [outputs], or null
  Activation activation;
  // Whether the first half of each panel, once activated, multiplies the second. W then has two
  // rows for each output.
  bool is_gated;

  int64_t groups() const { return (inputs + kGroup - 1) / kGroup; }
  int64_t panels() const { return ((outputs << is_gated) + kPanel - 1) / kPanel; }
  int64_t blocks() const { return (tokens + kBlock - 1) / kBlock; }
  // Tokens in a block. They are evened out, as a small one would wait for memory.
  int64_t block() const { return ((tokens - 1) / blocks() / kTileTokens + 1) * kTileTokens; }
  int64_t pieces() const { return blocks() * panels(); }
};

// `round` fills the scratch memory for a range of tokens. Once all are there, `multiply` writes a
// range of pieces: the first block's panels, then the second's.
struct Kernel {
  const char* name;
  int64_t (*scratch_bytes)(const Product&);
  void (*round)(const Product&, void* scratch, int64_t begin, int64_t end);
  void (*multiply)(const Product&, const void* scratch, int64_t begin, int64_t end);
};

// Those that this CPU runs, fastest first.
const std::vector<Kernel>& kernels();

}  // namespace dlmengine::matmul
