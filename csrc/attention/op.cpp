// The schemas and checks of attention and of the unpacked product, and their spread over threads.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "../checks.h"
#include "attention.h"

namespace dlmengine::attention {
namespace {

using namespace checks;
using OptionalTensor = std::optional<Tensor>;

// Waking a thread costs a few microseconds: about this many multiply-adds.
constexpr int64_t kWorthAThread = 1 << 18;
// Gathering a key, or a row of a matrix, takes about as long as using it for this many rows.
constexpr int64_t kGatherRows = 12;

Heads heads_of(const char* name, const Tensor& t) {
  STD_TORCH_CHECK(t.scalar_type() == ScalarType::Float && t.is_cpu() && t.dim() == 3 &&
                      t.size(1) > 0 && t.size(2) > 0 && (t.size(2) == 1 || t.stride(2) == 1),
                  name, " must be Float [tokens, heads, D] on the CPU, with D contiguous");
  return {static_cast<const float*>(t.data_ptr()), t.stride(0), t.stride(1)};
}

template <typename T>
const T* grid_of(const char* name, const OptionalTensor& t, ScalarType type, int64_t rows,
                 int64_t columns) {
  if (!t) return nullptr;
  STD_TORCH_CHECK(has_shape(*t, {rows, columns}), name, " must have shape [", rows, ", ", columns,
                  "]");
  return data_of<T>(name, *t, type);
}

// Rows are divided into the fewest even parts that have kMostRows at most.
int64_t parts_of(Range rows) { return (rows.size() + kMostRows - 1) / kMostRows; }
Range part_of(Range rows, int64_t n) {
  const int64_t parts = parts_of(rows);
  return {rows.begin + rows.size() * n / parts, rows.begin + rows.size() * (n + 1) / parts};
}

void run(const Attention& a, const std::vector<Piece>& pieces, const Kernel& kernel) {
  int64_t work = 1, most_rows = 0;
  for (const Piece& piece : pieces) {
    const int64_t keys = a.seen[(piece.rows.end - 1) / a.shared()].size();
    work += (piece.rows.size() + kGatherRows) * keys * 2 * a.size;
    most_rows = std::max(most_rows, piece.rows.size());
  }
  // Pieces differ in size, so each thread takes another whenever it is free.
  const int64_t count = pieces.size();
  std::atomic<int64_t> next{0};
  torch::stable::parallel_for(0, count, 1 + count * kWorthAThread / work, [&](int64_t, int64_t) {
    const std::unique_ptr<float[]> memory(new float[a.scratch_floats(most_rows) + 16]);
    // On a cache line, so that no vector load straddles two.
    float* scratch = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 64 / sizeof(float);
    for (int64_t n = next++; n < count; n = next++) kernel.attend(a, pieces[n], scratch);
  });
}

// dlmengine/layers/ragged.py describes the arguments.
Tensor attend(Tensor q, Tensor k, Tensor v, int64_t lanes, int64_t length, OptionalTensor places,
              OptionalTensor read, OptionalTensor sees, OptionalTensor first, OptionalTensor reach,
              double scale, int64_t kernel) {
  Attention a{heads_of("q", q), heads_of("k", k), heads_of("v", v)};
  const int64_t tokens = q.size(0), pool = k.size(0);
  a.heads = q.size(1), a.key_heads = k.size(1), a.size = q.size(2), a.scale = scale;
  STD_TORCH_CHECK(k.size(2) == a.size && has_shape(v, {pool, a.key_heads, a.size}),
                  "k and v must have one shape, with heads of the size of q's");
  STD_TORCH_CHECK(a.heads % a.key_heads == 0, "the key heads must divide the heads");
  STD_TORCH_CHECK(lanes > 0 && length > 0, "there must be at least one lane and one place in it");
  STD_TORCH_CHECK(places || tokens == lanes * length, "q must fill the lanes, or come with places");
  STD_TORCH_CHECK(read || pool % lanes == 0, "k must fill the lanes, or come with read");
  const int64_t keys = read && read->dim() == 2 ? read->size(1) : pool / lanes;
  const auto* place_of = grid_of<int64_t>("places", places, ScalarType::Long, 1, tokens);
  const auto* slot_of = grid_of<int64_t>("read", read, ScalarType::Long, lanes, keys);
  const auto* is_seen = grid_of<bool>("sees", sees, ScalarType::Bool, lanes, keys);
  const auto* begins = grid_of<int64_t>("first", first, ScalarType::Long, lanes, length);
  const auto* ends = grid_of<int64_t>("reach", reach, ScalarType::Long, lanes, length);

  // Hidden keys are dropped, so that padding changes no sum. `before` counts those that are kept.
  std::vector<int64_t> slots, before{0};
  slots.reserve(lanes * keys);
  before.reserve(lanes * keys + 1);
  for (int64_t i = 0; i < lanes * keys; ++i) {
    const int64_t slot = slot_of ? slot_of[i] : i;
    STD_TORCH_CHECK(0 <= slot && slot < pool, "read holds ", slot, ", but k has ", pool, " tokens");
    if (!is_seen || is_seen[i]) slots.push_back(slot);
    before.push_back(slots.size());
  }

  std::vector<Range> seen(tokens);
  std::vector<Piece> pieces;
  for (int64_t t = 0, start = 0; t < tokens; ++t) {
    const int64_t place = place_of ? place_of[t] : t, lane = place / length;
    STD_TORCH_CHECK(0 <= place && lane < lanes, "places holds ", place, ", which is in no lane");
    const int64_t* kept = before.data() + lane * keys;
    const int64_t end = ends ? std::clamp<int64_t>(ends[place], 0, keys) : keys;
    const int64_t begin = begins ? std::clamp<int64_t>(begins[place], 0, end) : 0;
    seen[t] = {kept[begin] - kept[0], kept[end] - kept[0]};
    if (t + 1 < tokens && (place_of ? place_of[t + 1] : t + 1) / length == lane) continue;
    const Range rows{start * a.shared(), (t + 1) * a.shared()};
    for (int64_t head = 0; head < a.key_heads; ++head) {
      for (int64_t n = parts_of(rows); n-- > 0;) {  // in a causal lane, the last is the longest
        pieces.push_back({slots.data() + kept[0], head, part_of(rows, n)});
      }
    }
    start = t + 1;
  }

  Tensor y = torch::stable::new_empty(q, {tokens, a.heads * a.size});
  a.y = static_cast<float*>(y.data_ptr());
  a.seen = seen.data();
  run(a, pieces, kernel_at(kernels(), kernel));
  return y;
}

Tensor linear(Tensor x, Tensor w, int64_t kernel) {
  STD_TORCH_CHECK(x.dim() > 0 && w.dim() == 2 && w.numel() > 0 && x.size(x.dim() - 1) == w.size(1),
                  "x must be [..., inputs] and w [outputs, inputs], with at least one of each");
  Linear p{data_of<float>("x", x, ScalarType::Float)};
  p.outputs = w.size(0), p.inputs = w.size(1), p.is_transposed = !w.is_contiguous();
  const Tensor stored = p.is_transposed ? torch::stable::transpose(w, 0, 1) : w;
  p.w = data_of<float>("w or its transpose", stored, ScalarType::Float);
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = p.outputs;
  Tensor y = torch::stable::new_empty(x, shape);
  p.y = static_cast<float*>(y.data_ptr());

  const auto multiply = kernel_at(kernels(), kernel).multiply;
  const Range tokens{0, x.numel() / p.inputs};
  const int64_t panels = (p.outputs + kWidest - 1) / kWidest;
  const int64_t rows = std::min<int64_t>(tokens.end, kMostRows);
  const int64_t work = (rows + kGatherRows) * kWidest * p.inputs;
  const auto some = [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int64_t column = n % panels * kWidest;
      multiply(p, part_of(tokens, n / panels), {column, std::min(column + kWidest, p.outputs)});
    }
  };
  torch::stable::parallel_for(0, parts_of(tokens) * panels, 1 + kWorthAThread / work, some);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dlmengine, m) {
  m.def(
      "attend(Tensor q, Tensor k, Tensor v, int lanes, int length, Tensor? places, Tensor? read, "
      "Tensor? sees, Tensor? first, Tensor? reach, float scale, int kernel=0) -> Tensor");
  m.def("linear(Tensor x, Tensor w, int kernel=0) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dlmengine, CPU, m) {
  m.impl("attend", TORCH_BOX(&attend));
  m.impl("linear", TORCH_BOX(&linear));
}

}  // namespace dlmengine::attention
