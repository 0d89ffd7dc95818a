// The CPU kernel. dispatch.cpp includes it once for each instruction set, with kLanes (floats in a
// vector) and kColumns (the side of a register tile) already defined.

typedef float Vec __attribute__((vector_size(kLanes * sizeof(float))));
typedef float Quad __attribute__((vector_size(4 * sizeof(float))));

// Tokens encoded together, so that encoder rows are read from memory once and then from L1.
constexpr int kTile = 4 * kGroup;

template <typename V>
inline V load(const float* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
inline void store(float* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

inline float sum_lanes(Vec v) {
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

template <typename T>
inline void widen(const T* from, int64_t stride, float* to, int64_t width) {
  int64_t i = 0;
#ifdef KERNEL_HAS_F16C
  if constexpr (std::is_same_v<T, torch::headeronly::Half>) {
    for (; stride == 1 && i + 8 <= width; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + i))));
    }
  }
#endif
  for (; i < width; ++i) to[i] = static_cast<float>(from[i * stride]);
}

template <typename T>
inline void narrow(const float* from, T* to, int64_t stride, int64_t width) {
  int64_t i = 0;
#ifdef KERNEL_HAS_F16C
  if constexpr (std::is_same_v<T, torch::headeronly::Half>) {
    for (; stride == 1 && i + 8 <= width; i += 8) {
      _mm_storeu_si128((__m128i*)(to + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; i < width; ++i) to[i * stride] = static_cast<T>(from[i]);
}

// Decoder rows, each with a weight for every one of N tokens.
template <int N>
struct Term {
  const float* row;
  float weight[N];
};

// Columns [i, i + C vectors) of: x[t] += scale[t] * (base + sum of weight[t] * row).
template <typename V, int N, int C>
inline void add_columns(float* const* x, const float* scale, const float* base,
                        const Term<N>* terms, int64_t count, int64_t i) {
  constexpr int lanes = sizeof(V) / sizeof(float);
  V sum[N][C];
  for (int c = 0; c < C; ++c) {
    for (int t = 0; t < N; ++t) sum[t][c] = load<V>(base + i + c * lanes);
  }
  for (int64_t j = 0; j < count; ++j) {
    V w[C];
    for (int c = 0; c < C; ++c) w[c] = load<V>(terms[j].row + i + c * lanes);
    for (int t = 0; t < N; ++t) {
      for (int c = 0; c < C; ++c) sum[t][c] += w[c] * terms[j].weight[t];
    }
  }
  for (int t = 0; t < N; ++t) {
    for (int c = 0; c < C; ++c) {
      float* at = x[t] + i + c * lanes;
      store(at, load<V>(at) + sum[t][c] * scale[t]);
    }
  }
}

template <int N, int C>
inline void add_rows(float* const* x, const float* scale, const float* base, const Term<N>* terms,
                     int64_t count, int64_t width) {
  int64_t i = 0;
  for (; i + C * kLanes <= width; i += C * kLanes) {
    add_columns<Vec, N, C>(x, scale, base, terms, count, i);
  }
  for (; i + kLanes <= width; i += kLanes) add_columns<Vec, N, 1>(x, scale, base, terms, count, i);
  for (; i < width; ++i) add_columns<float, N, 1>(x, scale, base, terms, count, i);
}

// dot[c][t] = x[t] . w[c]
inline void dot_tile(float* const* x, const float* const* w, int64_t width,
                     float (&dot)[kColumns][kGroup]) {
  Vec sum[kColumns][kGroup] = {};
  const int64_t whole = width - width % kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    Vec rows[kColumns];
    for (int c = 0; c < kColumns; ++c) rows[c] = load<Vec>(w[c] + i);
    for (int t = 0; t < kGroup; ++t) {
      const Vec state = load<Vec>(x[t] + i);
      for (int c = 0; c < kColumns; ++c) sum[c][t] += rows[c] * state;
    }
  }
#pragma GCC unroll 8
  for (int c = 0; c < kColumns; ++c) {
#pragma GCC unroll 8
    for (int t = 0; t < kGroup; ++t) dot[c][t] = sum_lanes(sum[c][t]);
  }
  for (int64_t i = whole; i < width; ++i) {
    for (int c = 0; c < kColumns; ++c) {
      for (int t = 0; t < kGroup; ++t) dot[c][t] += w[c][i] * x[t][i];
    }
  }
}

// One thread's share of an edit. Its memory grows with the selected features and the width only.
template <typename T>
class Worker {
 public:
  explicit Worker(const Edit& edit)
      : e(edit),
        staged(!std::is_same_v<T, float> || e.x.stride[2] != 1),
        pitch((e.width + 15) / 16 * 16),
        memory(new float[(3 + (staged ? kTile : 0)) * pitch + 16]),
        lowered(new Lowered[e.features]),
        raised(new Term<1>[e.features]),
        terms(new Term<kGroup>[e.features]) {
    // On a cache line, so that no vector load straddles two.
    zeros = memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) % 64) / sizeof(float);
    fold = zeros + pitch;
    spare = fold + pitch;
    stage = spare + pitch;
    std::fill_n(zeros, 3 * pitch, 0.f);
  }

  void edit(int64_t b, int64_t begin, int64_t end) {
    if (!plan(b)) return;
    int64_t tokens[kTile];
    int count = 0;
    for (int64_t t = begin; t < end; ++t) {
      if (!e.mask.data || e.mask.data[b * e.mask.stride[0] + t * e.mask.stride[1]]) {
        tokens[count++] = t;
      }
      if (count == kTile || (count > 0 && t == end - 1)) {
        edit_tile(b, tokens, count);
        count = 0;
      }
    }
  }

 private:
  // A feature with s < 0: the clamp may bind, so it needs each token's activation.
  struct Lowered {
    int64_t feature;
    float shift;
    float h[kTile];
  };

  // Sorts row b's features by sign, and sums those that the clamp cannot reach into `fold`.
  bool plan(int64_t b) {
    const int64_t row = e.row.data[b * e.row.stride[0]], step = e.step.data[b * e.step.stride[0]];
    if (row < 0 || row >= e.table_rows || step < 0 || step >= e.table_steps) return false;
    const float* alpha = e.alpha.data + row * e.alpha.stride[0] + step * e.alpha.stride[1];
    int64_t raised_count = 0;
    lowered_count = 0;
    for (int64_t j = 0; j < e.features; ++j) {
      float s = 0;
      for (int64_t a = 0; a < e.attributes; ++a) {
        s += alpha[a * e.alpha.stride[2]] * e.delta[a * e.features + j];
      }
      if (s < 0 && e.clamp) {
        lowered[lowered_count++] = {j, s, {}};
      } else if (s != 0) {
        raised[raised_count++] = {e.w_dec + j * e.width, {s}};
      }
    }
    if (raised_count + lowered_count == 0) return false;
    const float one = 1;
    std::fill_n(fold, e.width, 0.f);
    add_rows<1, 8>(&fold, &one, zeros, raised.get(), raised_count, e.width);
    return true;
  }

  T* state(int64_t b, int64_t t) const {
    return static_cast<T*>(e.x.data) + b * e.x.stride[0] + t * e.x.stride[1];
  }

  void edit_tile(int64_t b, const int64_t* tokens, int count) {
    float* x[kTile];
    float scale[kTile] = {};
    std::fill_n(x, kTile, spare);  // fills out the last group
    for (int t = 0; t < count; ++t) {
      x[t] = staged ? stage + t * pitch : reinterpret_cast<float*>(state(b, tokens[t]));
      if (staged) widen(state(b, tokens[t]), e.x.stride[2], x[t], e.width);
      scale[t] = 1;
      if (e.scale.data) scale[t] = e.scale.data[b * e.scale.stride[0] + tokens[t] * e.scale.stride[1]];
    }
    if (e.h.data) {
      read_activations(b, tokens, count);
    } else {
      encode(x, count);
    }
    for (int t = 0; t < count; t += kGroup) decode(x, scale, t, count);
    for (int t = 0; staged && t < count; ++t) {
      narrow(x[t], state(b, tokens[t]), e.x.stride[2], e.width);
    }
  }

  void read_activations(int64_t b, const int64_t* tokens, int count) {
    for (int64_t j = 0; j < lowered_count; ++j) {
      const float* h = e.h.data + b * e.h.stride[0] + lowered[j].feature * e.h.stride[2];
      for (int t = 0; t < count; ++t) lowered[j].h[t] = h[tokens[t] * e.h.stride[1]];
    }
  }

  void encode(float* const* x, int count) {
    for (int64_t j = 0; j < lowered_count; j += kColumns) {
      const int columns = static_cast<int>(std::min<int64_t>(kColumns, lowered_count - j));
      const float* w[kColumns];
      for (int c = 0; c < kColumns; ++c) {
        w[c] = c < columns ? e.w_enc + lowered[j + c].feature * e.width : zeros;
      }
      for (int first = 0; first < count; first += kGroup) {
        float dot[kColumns][kGroup];
        dot_tile(x + first, w, e.width, dot);
        for (int c = 0; c < columns; ++c) {
          Lowered& feature = lowered[j + c];
          const float bias = e.b_enc[feature.feature];
          for (int t = 0; t < kGroup; ++t) feature.h[first + t] = dot[c][t] + bias;
        }
      }
    }
  }

  // A decoder row is read only if its feature is active in one of the group's tokens.
  void decode(float* const* x, const float* scale, int first, int count) {
    int64_t used = 0;
    for (int64_t j = 0; j < lowered_count; ++j) {
      const Lowered& feature = lowered[j];
      Term<kGroup>& term = terms[used];
      term.row = e.w_dec + feature.feature * e.width;
      bool active = false;
      for (int t = 0; t < kGroup; ++t) {
        term.weight[t] = std::max(std::min(-feature.h[first + t], 0.f), feature.shift);
        active |= (first + t < count) & (term.weight[t] != 0);
      }
      used += active;
    }
    add_rows<kGroup, kColumns>(x + first, scale + first, fold, terms.get(), used, e.width);
  }

  const Edit& e;
  const bool staged;  // whether tokens are copied to `stage` as contiguous floats
  const int64_t pitch;
  const std::unique_ptr<float[]> memory;
  const std::unique_ptr<Lowered[]> lowered;
  const std::unique_ptr<Term<1>[]> raised;
  const std::unique_ptr<Term<kGroup>[]> terms;
  float *zeros, *fold, *spare, *stage;
  int64_t lowered_count = 0;
};

// Edits the groups [begin, end), counted row by row.
template <typename T>
void run_groups(const Edit& e, int64_t begin, int64_t end) {
  Worker<T> worker(e);
  const int64_t per_row = (e.length + kGroup - 1) / kGroup;
  for (int64_t b = begin / per_row; b * per_row < end; ++b) {
    worker.edit(b, std::max<int64_t>(begin - b * per_row, 0) * kGroup,
                std::min((end - b * per_row) * kGroup, e.length));
  }
}

void run(const Edit& e, int64_t begin, int64_t end) {
  switch (e.dtype) {
    case Dtype::kFloat32: return run_groups<float>(e, begin, end);
    case Dtype::kBFloat16: return run_groups<torch::headeronly::BFloat16>(e, begin, end);
    case Dtype::kFloat16: return run_groups<torch::headeronly::Half>(e, begin, end);
  }
}
