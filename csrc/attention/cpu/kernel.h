// The CPU kernel. kernels.cpp includes it once for each instruction set, after vectors.h and kRows,
// the height of a register tile.
//
// A block of keys and values is gathered into panels, which stay in cache for all of a piece's
// queries. The softmax is FlashAttention's: sums so far shrink when a block has a higher score.

constexpr int kWidth = 2 * kLanes;  // of a tile, and of a panel
constexpr int kLine = 16;           // floats in a cache line
constexpr float kNoPeak = std::numeric_limits<float>::lowest();
constexpr auto kEachLane = std::make_index_sequence<kLanes>();

// The first `count` lanes. The others are zero.
inline Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  float some[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) some[i] = from[i];
  return load<Floats>(some);
}

inline void store_some(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  for (int64_t i = 0; i < count; ++i) to[i] = value[i];
}

// Exchanges a's odd runs of N lanes with b's even ones.
template <size_t N, size_t... I>
inline void exchange(Floats& a, Floats& b, std::index_sequence<I...>) {
  const Floats x = a, y = b;
  a = Floats{(I & N ? y : x)[I & ~N]...};
  b = Floats{(I & N ? y : x)[I | N]...};
}

template <int N = kLanes / 2>
inline void transpose(Floats (&square)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
    exchange<N>(square[i + i / N * N], square[i + i / N * N + N], kEachLane);
  }
  if constexpr (N > 1) transpose<N / 2>(square);
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats plus(Floats a, Floats b) { return a + b; }

// All lanes combined, in every lane.
template <Floats (*Combine)(Floats, Floats), int N = kLanes / 2>
inline Floats across(Floats a) {
  Floats b = a;
  exchange<N>(a, b, kEachLane);
  if constexpr (N > 1) return across<Combine, N / 2>(Combine(a, b));
  return Combine(a, b);
}

// kLanes rows become as many columns of a panel, whose height is `size` rounded up to kLanes.
inline void gather_columns(const float* const* rows, int64_t size, float* panel) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats square[kLanes];
    if (i + kLanes <= size) {
      PRAGMA(GCC unroll 16) for (int j = 0; j < kLanes; ++j) square[j] = load<Floats>(rows[j] + i);
    } else {
      for (int j = 0; j < kLanes; ++j) square[j] = load_some(rows[j] + i, size - i);
    }
    transpose(square);
    PRAGMA(GCC unroll 16) for (int j = 0; j < kLanes; ++j) {
      store(panel + (i + j) * kWidth, square[j]);
    }
  }
}

inline void gather_row(const float* row, int64_t count, float* to) {
  store(to, load_some(row, count));
  store(to + kLanes, count > kLanes ? load_some(row + kLanes, count - kLanes) : Floats{});
}

struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// sums[t] = (or +=) the sum of x[t][i] * panel[i], one term after another. There is at least one.
template <bool Adds, int T>
void tile(const float* x, int64_t stride, const float* panel, Range terms, Rows sums) {
  if (terms.begin >= terms.end) __builtin_unreachable();  // or the sums would go by the stack
  Floats sum[T][2];
  UNROLLED for (int t = 0; t < T; ++t) {
    UNROLLED for (int v = 0; v < 2; ++v) {
      sum[t][v] = Adds ? load<Floats>(sums[t] + v * kLanes) : Floats{};
    }
  }
  PRAGMA(GCC unroll 2) for (int64_t i = terms.begin; i < terms.end; ++i) {
    Floats w[2];
    UNROLLED for (int v = 0; v < 2; ++v) w[v] = load<Floats>(panel + i * kWidth + v * kLanes);
    UNROLLED for (int t = 0; t < T; ++t) {
      UNROLLED for (int v = 0; v < 2; ++v) sum[t][v] += w[v] * x[t * stride + i];
    }
  }
  UNROLLED for (int t = 0; t < T; ++t) {
    UNROLLED for (int v = 0; v < 2; ++v) store(sums[t] + v * kLanes, sum[t][v]);
  }
}

template <bool Adds, size_t... T>
constexpr auto tiles_by_height(std::index_sequence<T...>) {
  return std::array{tile<Adds, T + 1>...};
}

constexpr auto kSet = tiles_by_height<false>(std::make_index_sequence<kRows>());
constexpr auto kAdd = tiles_by_height<true>(std::make_index_sequence<kRows>());

// The least range that holds all of some.
inline Range hull(const Range* ranges, int64_t count) {
  Range all{std::numeric_limits<int64_t>::max(), 0};
  for (const Range* r = ranges; r < ranges + count; ++r) {
    if (r->size() > 0) all = {std::min(all.begin, r->begin), std::max(all.end, r->end)};
  }
  return {std::min(all.begin, all.end), all.end};
}

// The part of a range that lies in the block from `first`, counted from there.
inline Range within(Range range, int64_t first) {
  return {std::clamp<int64_t>(range.begin - first, 0, kKeys),
          std::clamp<int64_t>(range.end - first, 0, kKeys)};
}

template <size_t... I>
inline void hide_unseen(float* scores, int first, Range seen, std::index_sequence<I...>) {
  const Ints key = Ints{I...} + first;
  const Floats hidden = Floats{} - std::numeric_limits<float>::infinity();
  const Floats some = key >= static_cast<int>(seen.begin) ? load<Floats>(scores + first) : hidden;
  store(scores + first, key < static_cast<int>(seen.end) ? some : hidden);
}

// 2^x for x <= 0. Below 2^-100 it is 0: Intel's cores take a hundred cycles over a
// denormal. Each step waits for the last, so N vectors take theirs side by side.
template <int N>
inline void powers_of_two(Floats (&x)[N]) {
  constexpr float kLn2 = 0.693147181f, kShift = kRounder + 127;
  Floats shifted[N], rest[N], series[N];
  UNROLLED for (int n = 0; n < N; ++n) {
    shifted[n] = x[n] + kShift;
    rest[n] = x[n] - (shifted[n] - kShift);
    series[n] = Floats{} + 1.54035304e-4f;  // Taylor's: (ln 2)^k / k!
  }
  UNROLLED for (float term : {1.3333558e-3f, 9.618129e-3f, 0.05550411f, 0.24022651f, kLn2, 1.f}) {
    UNROLLED for (int n = 0; n < N; ++n) series[n] = series[n] * rest[n] + term;
  }
  UNROLLED for (int n = 0; n < N; ++n) {
    x[n] = (Floats)((Ints)(series[n] * (Floats)((Words)shifted[n] << 23)) & ~(x[n] < -100.f));
  }
}

// Turns N vectors of scores into weights, and returns their sum.
template <int N>
inline Floats to_weights(float* scores, Floats peak) {
  Floats x[N];
  UNROLLED for (int n = 0; n < N; ++n) x[n] = load<Floats>(scores + n * kLanes) - peak;
  powers_of_two(x);
  UNROLLED for (int n = 0; n < N; ++n) store(scores + n * kLanes, x[n]);
  UNROLLED for (int n = 1; n < N; ++n) x[0] += x[n];
  return x[0];
}

class Worker {
 public:
  Worker(const Attention& attention, const Piece& piece, float* scratch)
      : a(attention),
        p(piece),
        pitch(a.pitch()),
        keys(scratch),
        values(keys + kKeys * pitch),
        queries{values + kKeys * pitch, pitch},
        mixed{queries[p.rows.size()], pitch} {}

  void run() {
    const int64_t rows = p.rows.size();
    start();
    const Range all = hull(seen, rows);
    for (int64_t first = all.begin / kKeys * kKeys; first < all.end; first += kKeys) {
      gather(first, within(all, first), all.end);
      for (int64_t row = 0; row < rows; row += kRows) {
        add_block(row, std::min<int64_t>(kRows, rows - row), first);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      prefetch(outputs[row]);
      total[row] = seen[row].size() > 0 ? 1 / across<plus>(total[row]) : Floats{};
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Floats share = total[row];
      for (int64_t i = 0; i < a.size; i += kLanes) {
        store_some(outputs[row] + i, load<Floats>(mixed[row] + i) * share, a.size - i);
      }
    }
  }

 private:
  // One head's tokens lie too far apart for the CPU to foresee them. GCC would drop a call that
  // only prefetches, unless it is inlined.
  [[gnu::always_inline]] void prefetch(const float* head) const {
    for (int64_t i = 0; i < a.size; i += kLine) __builtin_prefetch(head + i);
  }

  [[gnu::always_inline]] void prefetch_key(int64_t key) const {
    prefetch(a.k.at(p.slots[key], p.key_head));
    prefetch(a.v.at(p.slots[key], p.key_head));
  }

  void start() {
    const float scale = a.scale * 1.44269504f;  // so that weights are powers of two
    const int64_t shared = a.shared(), last = (p.rows.end - 1) / shared;
    int64_t token = p.rows.begin / shared, among = p.rows.begin % shared;
    for (int64_t row = 0; row < p.rows.size(); ++row) {
      const int64_t head = p.key_head * shared + among;
      const float* q = a.q.at(token, head);
      prefetch(a.q.at(std::min(token + 4, last), head));
      for (int64_t i = 0; i < a.size; i += kLanes) {
        store(queries[row] + i, load_some(q + i, a.size - i) * scale);
      }
      seen[row] = a.seen[token];
      outputs[row] = a.y + (token * a.heads + head) * a.size;
      peak[row] = Floats{} + kNoPeak;
      total[row] = Floats{};
      if (++among == shared) among = 0, ++token;
    }
    std::fill(mixed[0], mixed[p.rows.size()], 0.f);
  }

  // `some` of the block's keys. Their panels are filled out with copies, whose scores are hidden.
  void gather(int64_t first, Range some, int64_t end) {
    const int64_t filled = (some.end + kWidth - 1) / kWidth * kWidth;
    for (int64_t key = some.begin / kWidth * kWidth; key < filled; key += kLanes) {
      const float* rows[kLanes];
      for (int j = 0; j < kLanes; ++j) {
        const int64_t real = std::clamp(key + j, some.begin, some.end - 1);
        rows[j] = a.k.at(p.slots[first + real], p.key_head);
        if (real != key + j) continue;
        prefetch_key(std::min(first + real + kLanes, end - 1));
        const float* value = a.v.at(p.slots[first + real], p.key_head);
        for (int64_t i = 0; i < a.size; i += kWidth) {
          gather_row(value + i, a.size - i, values + i * kKeys + real * kWidth);
        }
      }
      gather_columns(rows, a.size, keys + key / kWidth * kWidth * pitch + key % kWidth);
    }
  }

  void add_block(int64_t row, int count, int64_t first) {
    Range own[kRows], common{0, kKeys};
    for (int t = 0; t < count; ++t) {
      own[t] = within(seen[row + t], first);
      common = {std::max(common.begin, own[t].begin), std::min(common.end, own[t].end)};
    }
    const Range any = hull(own, count);
    for (int64_t key = any.begin / kWidth * kWidth; key < any.end; key += kWidth) {
      const Rows sums{scores[0] + key, kKeys};
      kSet[count - 1](queries[row], pitch, keys + key * pitch, {0, a.size}, sums);
    }
    for (int t = 0; t < count; ++t) {
      if (own[t].size() > 0) find_peak(scores[t], own[t], row + t);
    }
    for (int t = 0; t < count; ++t) {
      if (own[t].size() > 0) weigh(scores[t], own[t], row + t);
    }
    // A value that a query does not see is left out: a weight of zero would let a NaN through.
    if (common.size() <= 0) common = {kKeys, kKeys};
    for (int t = 0; t < count; ++t) {
      mix(row, t, 1, {own[t].begin, std::min(common.begin, own[t].end)});
    }
    mix(row, 0, count, common);
    for (int t = 0; t < count; ++t) mix(row, t, 1, {common.end, own[t].end});
  }

  // Hides the keys that a query does not see, and shrinks its sums if another has a higher score.
  void find_peak(float* own, Range some, int64_t row) {
    const int first = some.begin / kLanes * kLanes, last = (some.end - 1) / kLanes * kLanes;
    if (some.begin % kLanes) hide_unseen(own, first, some, kEachLane);
    if (some.end % kLanes) hide_unseen(own, last, some, kEachLane);
    const Floats old = peak[row];
    Floats top = old;
    for (int i = first; i <= last; i += kLanes) top = larger(load<Floats>(own + i), top);
    peak[row] = top = across<larger>(top);
    if (old[0] == kNoPeak || old[0] == top[0]) return;
    Floats shrink[] = {old - top};
    powers_of_two(shrink);
    total[row] *= shrink[0];
    float* const end = mixed[row + 1];
    for (float* at = mixed[row]; at < end; at += kLanes) store(at, load<Floats>(at) * shrink[0]);
  }

  void weigh(float* own, Range some, int64_t row) {
    const Floats top = peak[row];
    Floats sum = {};
    int i = some.begin / kLanes * kLanes;
    for (; i + 3 * kLanes < some.end; i += 4 * kLanes) sum += to_weights<4>(own + i, top);
    for (; i < some.end; i += kLanes) sum += to_weights<1>(own + i, top);
    total[row] += sum;
  }

  void mix(int64_t row, int t, int count, Range some) {
    for (int64_t i = 0; some.size() > 0 && i < a.size; i += kWidth) {
      const Rows sums{mixed[row + t] + i, pitch};
      kAdd[count - 1](scores[t], kKeys, values + i * kKeys, some, sums);
    }
  }

  const Attention a;
  const Piece p;
  const int64_t pitch;
  float* const keys;    // [kKeys / kWidth, pitch, kWidth]
  float* const values;  // [pitch / kWidth, kKeys, kWidth]
  const Rows queries, mixed;
  Range seen[kMostRows];
  float* outputs[kMostRows];
  Floats peak[kMostRows];   // the highest score so far, in every lane
  Floats total[kMostRows];  // the weights so far, summed lane by lane
  alignas(64) float scores[kRows][kKeys];
};

void attend(const Attention& a, const Piece& piece, float* scratch) {
  Worker(a, piece, scratch).run();
}

void multiply(const Linear& p, Range tokens, Range outputs) {
  constexpr int64_t kDepth = 256;  // so that a panel stays in the first cache
  alignas(64) float panel[kDepth * kWidth], sums[kMostRows][kWidth];
  for (int64_t column = outputs.begin; column < outputs.end; column += kWidth) {
    const int64_t width = std::min<int64_t>(kWidth, outputs.end - column);
    for (int64_t first = 0; first < p.inputs; first += kDepth) {
      const int64_t depth = std::min(kDepth, p.inputs - first);
      if (p.is_transposed) {
        for (int64_t i = 0; i < depth; ++i) {
          gather_row(p.w + (first + i) * p.outputs + column, width, panel + i * kWidth);
        }
      } else {
        const float* rows[kWidth];
        for (int64_t j = 0; j < kWidth; ++j) {
          rows[j] = p.w + (column + std::min(j, width - 1)) * p.inputs + first;
        }
        for (int j = 0; j < kWidth; j += kLanes) gather_columns(rows + j, depth, panel + j);
      }
      for (int64_t t = 0; t < tokens.size(); t += kRows) {
        const auto some = (first ? kAdd : kSet)[std::min<int64_t>(kRows, tokens.size() - t) - 1];
        const float* x = p.x + (tokens.begin + t) * p.inputs + first;
        some(x, p.inputs, panel, {0, depth}, {sums[t], kWidth});
      }
    }
    for (int64_t t = 0; t < tokens.size(); ++t) {
      std::copy_n(sums[t], width, p.y + (tokens.begin + t) * p.outputs + column);
    }
  }
}
