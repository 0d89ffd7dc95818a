// One product with packed weights, as plain pointers: all that a kernel knows of torch.
//
//   y = activation(x W^T + bias) + residual
//
// Below 32 bits, each row of W and each token is first multiplied by a gain for each channel, and
// rotated by a Hadamard matrix. That leaves x W^T as it was, and spreads a few large channels over
// all, so that one scale a row and one a token are enough. The product is then an exact sum of
// integers. Floats are summed in a fixed order. So a token's result depends neither on the other
// tokens nor on the number of threads.
#pragma once

#include <cstdint>
#include <vector>

namespace dlmengine::matmul {

constexpr int kGroup = 64;             // inputs are padded to a multiple of this
constexpr int kPanel = 32;             // rows of W that are stored interleaved
constexpr int kBlock = 144;            // the most tokens that share one pass over the weights
constexpr int kTileTokens = 48;        // a multiple of every register tile's height
constexpr int kMostInputs = 1 << 17;  // whose products' sum fits in 32 bits

// The sizes of a 5-bit weight. A rotated row is close to normally distributed, and these are
// Lloyd and Max's levels for that, with a standard deviation of kDeviation.
constexpr int8_t kLevels[16] = {3, 8, 13, 18, 23, 29, 35, 41, 47, 54, 61, 70, 79, 90, 105, 127};
constexpr float kDeviation = 39;

// Memory on a cache line, so that no vector straddles two.
constexpr int kLine = 64;
struct alignas(kLine) Line {
  char bytes[kLine];
};

enum class Activation { kNone, kGelu, kGeluTanh, kSilu };

// W, padded to whole panels and groups. A group of one row is 2 * bits words of four bytes:
//
//   32 bits  a word is a float. There are no scales or gains, and nothing is rotated.
//    8 bits  a byte is a weight from -127 to 127.
//    5 bits  the low nibbles of the first 32 bytes, and then their high ones, index kLevels. Bit j
//            of byte b of word 8 + h is the sign of weight 32 h + 4 j + b.
struct Matrix {
  int64_t rows, inputs;
  int bits;
  uint8_t* codes;      // [panels, groups, 2 * bits, kPanel, 4]
  float* scales;       // [panels, 2, kPanel]: each row's scale, then the sum of its integers
  const float* gains;  // [inputs]: those of x or, for packing, their reciprocals

  int64_t groups() const { return (inputs + kGroup - 1) / kGroup; }
  int64_t padded() const { return groups() * kGroup; }
  int64_t rotated() const { return padded() & -padded(); }  // the Hadamard matrix's size
  int64_t panels() const { return (rows + kPanel - 1) / kPanel; }
  int64_t panel_bytes() const { return padded() * kPanel * bits / 8; }
};

struct Product {
  const float* x;  // [tokens, inputs]
  float* y;        // [tokens, outputs]
  int64_t tokens, outputs;
  Matrix w;
  const float* bias;      // [outputs], or null
  const float* residual;  // [tokens, outputs], or null
  Activation activation;
  // Whether the first half of each panel, once activated, multiplies the second. W then has two
  // rows for each output.
  bool is_gated;

  int64_t blocks() const { return (tokens + kBlock - 1) / kBlock; }
  // Tokens in a block. They are evened out, as a small one would wait for memory.
  int64_t block() const { return ((tokens - 1) / blocks() / kTileTokens + 1) * kTileTokens; }
  int64_t pieces() const { return blocks() * w.panels(); }
};

// `round` fills the scratch memory for a range of tokens. Once all are there, `multiply` writes a
// range of pieces: the first block's panels, then the second's. `pack` makes a range of panels from
// floats [rows, inputs], and `unpack_row` gives a row back.
struct Kernel {
  const char* name;
  int64_t (*scratch_bytes)(const Product&);
  void (*round)(const Product&, void* scratch, int64_t begin, int64_t end);
  void (*multiply)(const Product&, const void* scratch, int64_t begin, int64_t end);
  void (*pack)(const float* from, const Matrix&, int64_t begin, int64_t end);
  void (*unpack_row)(const Matrix&, int64_t row, float* to);
};

// Those that this CPU runs, fastest first.
const std::vector<Kernel>& kernels();

}  // namespace dlmengine::matmul
