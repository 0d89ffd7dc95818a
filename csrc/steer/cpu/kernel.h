// The CPU kernel. dispatch.cpp includes it once for each instruction set, with kLanes (floats in a
// vector) and kColumns (the side of a register tile) already defined.

typedef float Vec __attribute__((vector_size(kLanes * sizeof(float))));
typedef float Quad __attribute__((vector_size(4 * sizeof(float))));

// Tokens edited together, so that each piece of the weights is fetched once and then is in cache.
constexpr int kTile = 8 * kGroup;
// Columns encoded at a time: a group's states then stay in L1 while encoder rows stream past.
constexpr int64_t kSpan = 1024;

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

// In every four lanes: {a0 + a1, a2 + a3, b0 + b1, b2 + b3}.
template <size_t... I>
inline Vec add_pairs(Vec a, Vec b, std::index_sequence<I...>) {
  return Vec{(I & 2 ? b : a)[I / 4 * 4 + I % 2 * 2]...} +
         Vec{(I & 2 ? b : a)[I / 4 * 4 + I % 2 * 2 + 1]...};
}

// The total of each of four vectors, in far fewer shuffles than one at a time.
inline Quad totals(const Vec (&v)[4]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  const Vec mixed = add_pairs(add_pairs(v[0], v[1], lanes), add_pairs(v[2], v[3], lanes), lanes);
  Quad quads[kLanes / 4];
  std::memcpy(quads, &mixed, sizeof mixed);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return quads[0];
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

// For each of N tokens: x[t] += scale[t] * (base + sum of weight[t] * row).
template <int N>
struct Sum {
  float* const* x;
  const float* scale;
  const float* base;
  const Term<N>* terms;
  int64_t count;
};

// The columns [i, i + C vectors) of a sum.
template <typename V, int N, int C>
inline void add_columns(const Sum<N> of, int64_t i) {
  constexpr int lanes = sizeof(V) / sizeof(float);
  V sum[N][C];
  UNROLLED for (int c = 0; c < C; ++c) {
    UNROLLED for (int t = 0; t < N; ++t) sum[t][c] = load<V>(of.base + i + c * lanes);
  }
  for (int64_t j = 0; j < of.count; ++j) {
    V w[C];
    UNROLLED for (int c = 0; c < C; ++c) w[c] = load<V>(of.terms[j].row + i + c * lanes);
    UNROLLED for (int t = 0; t < N; ++t) {
      UNROLLED for (int c = 0; c < C; ++c) sum[t][c] += w[c] * of.terms[j].weight[t];
    }
  }
  UNROLLED for (int t = 0; t < N; ++t) {
    UNROLLED for (int c = 0; c < C; ++c) {
      float* at = of.x[t] + i + c * lanes;
      store(at, load<V>(at) + sum[t][c] * of.scale[t]);
    }
  }
}

// The sums take each strip of columns in turn, while its decoder rows are in cache.
template <int N, int C>
inline void add_rows(const Sum<N>* sums, int count, int64_t width) {
  int64_t i = 0;
  for (; i + C * kLanes <= width; i += C * kLanes) {
    for (int s = 0; s < count; ++s) add_columns<Vec, N, C>(sums[s], i);
  }
  for (; i + kLanes <= width; i += kLanes) {
    for (int s = 0; s < count; ++s) add_columns<Vec, N, 1>(sums[s], i);
  }
  for (; i < width; ++i) {
    for (int s = 0; s < count; ++s) add_columns<float, N, 1>(sums[s], i);
  }
}

// h[c][t] += x[t] . w[c], over the columns [i, end).
inline void add_dots(float* const* h, float* const* x, const float* const* w, int64_t i,
                     int64_t end) {
  Vec sum[kColumns][kGroup];
  UNROLLED for (int c = 0; c < kColumns; ++c) {
    UNROLLED for (int t = 0; t < kGroup; ++t) sum[c][t] = Vec{};
  }
  for (; i + kLanes <= end; i += kLanes) {
    Vec rows[kColumns];
    UNROLLED for (int c = 0; c < kColumns; ++c) rows[c] = load<Vec>(w[c] + i);
    UNROLLED for (int t = 0; t < kGroup; ++t) {
      const Vec state = load<Vec>(x[t] + i);
      UNROLLED for (int c = 0; c < kColumns; ++c) sum[c][t] += rows[c] * state;
    }
  }
  UNROLLED for (int c = 0; c < kColumns; ++c) store(h[c], load<Quad>(h[c]) + totals(sum[c]));
  for (; i < end; ++i) {
    for (int c = 0; c < kColumns; ++c) {
      for (int t = 0; t < kGroup; ++t) h[c][t] += w[c][i] * x[t][i];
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
        terms(new Term<kGroup>[e.features * (kTile / kGroup)]) {
    // On a cache line, so that no vector load straddles two.
    zeros = memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) % 64) / sizeof(float);
    fold = zeros + pitch;
    spare = fold + pitch;
    stage = spare + pitch;
    std::fill_n(zeros, 3 * pitch, 0.f);
  }

  // Neighbouring rows with one place in the table are edited as one. So lanes that lie end to end
  // need no padding: each token comes as a row of its own.
  void edit(int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t b = begin / e.length;
      int64_t next = b + 1;
      while (next * e.length < end && place(next) == place(b)) ++next;
      if (plan(b)) edit_alike(begin, std::min(next * e.length, end));
      begin = next * e.length;
    }
  }

 private:
  // A feature with s < 0: the clamp may bind, so it needs each token's activation.
  struct Lowered {
    int64_t feature;
    float shift;
    float h[kTile];
  };

  struct Token {
    int64_t b, t;

    template <typename U, int N>
    int64_t in(const View<U, N>& view) const {
      return b * view.stride[0] + t * view.stride[1];
    }
  };

  std::pair<int64_t, int64_t> place(int64_t b) const {
    return {e.row.data[b * e.row.stride[0]], e.step.data[b * e.step.stride[0]]};
  }

  // Sorts row b's features by sign, and sums those that the clamp cannot reach into `fold`.
  bool plan(int64_t b) {
    const auto [row, step] = place(b);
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
    const Sum<1> sum{&fold, &one, zeros, raised.get(), raised_count};
    add_rows<1, 8>(&sum, 1, e.width);
    return true;
  }

  T* state(Token token) const { return static_cast<T*>(e.x.data) + token.in(e.x); }

  void edit_alike(int64_t begin, int64_t end) {
    Token tokens[kTile];
    int count = 0;
    for (int64_t n = begin; n < end; ++n) {
      const Token token{n / e.length, n % e.length};
      if (!e.mask.data || e.mask.data[token.in(e.mask)]) tokens[count++] = token;
      if (count == kTile || (count > 0 && n == end - 1)) {
        edit_tile(tokens, count);
        count = 0;
      }
    }
  }

  void edit_tile(const Token* tokens, int count) {
    float* x[kTile];
    float scale[kTile] = {};
    std::fill_n(x, kTile, spare);  // fills out the last group
    for (int t = 0; t < count; ++t) {
      x[t] = staged ? stage + t * pitch : reinterpret_cast<float*>(state(tokens[t]));
      if (staged) widen(state(tokens[t]), e.x.stride[2], x[t], e.width);
      scale[t] = e.scale.data ? e.scale.data[tokens[t].in(e.scale)] : 1;
    }
    if (e.h.data) {
      read_activations(tokens, count);
    } else {
      encode(x, count);
    }
    decode(x, scale, count);
    for (int t = 0; staged && t < count; ++t) {
      narrow(x[t], state(tokens[t]), e.x.stride[2], e.width);
    }
  }

  void read_activations(const Token* tokens, int count) {
    for (int64_t j = 0; j < lowered_count; ++j) {
      const float* h = e.h.data + lowered[j].feature * e.h.stride[2];
      for (int t = 0; t < count; ++t) lowered[j].h[t] = h[tokens[t].in(e.h)];
    }
  }

  void encode(float* const* x, int count) {
    for (int64_t j = 0; j < lowered_count; ++j) {
      std::fill_n(lowered[j].h, kTile, e.b_enc[lowered[j].feature]);
    }
    float unused[kGroup] = {};
    for (int64_t i = 0; i < e.width; i += kSpan) {
      for (int first = 0; first < count; first += kGroup) {
        for (int64_t j = 0; j < lowered_count; j += kColumns) {
          const float* w[kColumns];
          float* h[kColumns];
          for (int c = 0; c < kColumns; ++c) {
            const bool real = j + c < lowered_count;
            w[c] = real ? e.w_enc + lowered[j + c].feature * e.width : zeros;
            h[c] = real ? lowered[j + c].h + first : unused;
          }
          add_dots(h, x + first, w, i, std::min(i + kSpan, e.width));
        }
      }
    }
  }

  // A group reads a decoder row only if its feature is active in one of the group's tokens.
  void decode(float* const* x, const float* scale, int count) {
    Sum<kGroup> sums[kTile / kGroup];
    int groups = 0;
    Term<kGroup>* term = terms.get();
    for (int first = 0; first < count; first += kGroup) {
      const Term<kGroup>* own = term;
      for (int64_t j = 0; j < lowered_count; ++j) {
        const Lowered& feature = lowered[j];
        term->row = e.w_dec + feature.feature * e.width;
        bool active = false;
        for (int t = 0; t < kGroup; ++t) {
          term->weight[t] = std::max(std::min(-feature.h[first + t], 0.f), feature.shift);
          active |= (first + t < count) & (term->weight[t] != 0);
        }
        term += active;
      }
      sums[groups++] = {x + first, scale + first, fold, own, term - own};
    }
    add_rows<kGroup, kColumns>(sums, groups, e.width);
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

// Edits the tokens [begin, end), counted row by row.
void run(const Edit& e, int64_t begin, int64_t end) {
  switch (e.dtype) {
    case Dtype::kFloat32: return Worker<float>(e).edit(begin, end);
    case Dtype::kBFloat16: return Worker<torch::headeronly::BFloat16>(e).edit(begin, end);
    case Dtype::kFloat16: return Worker<torch::headeronly::Half>(e).edit(begin, end);
  }
}
