// The product with weights of 8 or 5 bits. Part of kernel.h.

static_assert(kTileTokens % kTokens == 0);

// So few wait for memory whatever multiplies them, and read each weight once.
constexpr int kFewTokens = std::min(kTokens, 8);

// The tokens' scales follow their groups.
template <typename C>
auto* token_scales(const Product& p, C* scratch) {
  using Scale = std::conditional_t<std::is_const_v<C>, const float, float>;
  return reinterpret_cast<Scale*>(scratch + bytes_of_groups<Code, kTokens>(p) / sizeof(Code));
}

inline void round_tokens(const Product& p, Code* scratch, int64_t begin, int64_t end) {
  const int64_t padded = p.w.padded();
  const auto memory = lines_for(padded * sizeof(float));
  float* x = reinterpret_cast<float*>(memory.get());
  for (int64_t t = begin; t < end; ++t) {
    rotate_with_gains(p.x + t * p.w.inputs, p.w, x);
    const float scale = token_scales(p, scratch)[t] = peak_of(x, padded) / 127;
    Code* __restrict to = first_group<Code, kTokens>(scratch, p, t);
    for (const float* from = x; from < x + padded; from += kGroup, to += kTokens * kGroup) {
      ROLLED for (int i = 0; i < kGroup; ++i) to[i] = nearest(from[i] / scale) + kBias;
    }
  }
}

// Inputs 4 step to 4 step + 3 of a vector of rows, within one half of a group.
template <int Bits>
inline Bytes weights_at(const uint8_t* group, int half, int step) {
  const auto word = [&](int n) { return load<Words>(group + n * kPanel * 4); };
  if constexpr (Bits == 8) {
    return (Bytes)word(8 * half + step);
  } else {
    const Bytes size = levels((Bytes)(word(step) >> 4 * half & 0x0f0f0f0f));
    return (Bytes)(word(8 + half) << (7 - step)) < 0 ? -size : size;
  }
}

using Totals = uint32_t (*)[kPanel];  // unsigned, since biased sums may wrap around

// T tokens times the two vectors of a panel's rows that start at `column`.
template <int Bits, int T>
void tile(const Code* x, const uint8_t* codes, int64_t groups, Prefetch& prefetch, Totals totals,
          int column) {
  Words sum[T][kVectors] = {};
  Prefetch ahead = prefetch;
  for (codes += column * 4; groups > 0; --groups, x += kTokens * kGroup) {
    ROLLED for (int half = 0; half < 2; ++half) {
      ahead.advance();
      UNROLLED for (int step = 0; step < 8; ++step) {
        Dot::Weights w[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          w[v] = Dot::prepare(weights_at<Bits>(codes + v * kLanes * 4, half, step));
        }
        UNROLLED for (int t = 0; t < T; ++t) {
          const Code* four = x + t * kGroup + 32 * half + 4 * step;
          UNROLLED for (int v = 0; v < kVectors; ++v) sum[t][v] = Dot::add(sum[t][v], w[v], four);
        }
      }
    }
    codes += 2 * Bits * kPanel * 4;
  }
  prefetch = ahead;
  UNROLLED for (int t = 0; t < T; ++t) {
    UNROLLED for (int v = 0; v < kVectors; ++v) store(totals[t] + column + v * kLanes, sum[t][v]);
  }
}

#ifdef WITH_AMX
// As `tile` in 8 bits, for all 16 tokens. Those past the last give sums that nothing reads.
inline void amx_tile(const Code* x, const uint8_t* codes, int64_t groups, Prefetch& prefetch,
                     Totals totals, int) {
  amx::start();
  for (; groups > 0; --groups, x += kTokens * kGroup, codes += kGroup * kPanel) {
    prefetch.advance(), prefetch.advance();
    amx::load<2>(x, kGroup);
    amx::load<3>(codes, kPanel * 4);
    amx::add_products<0, 2, 3>();
    amx::load<4>(codes + kLine, kPanel * 4);
    amx::add_products<1, 2, 4>();
  }
  amx::store<0>(totals[0], sizeof *totals);
  amx::store<1>(totals[0] + kLanes, sizeof *totals);
  amx::release();
}

template <int Bits, int T>
constexpr auto kTile = T > kFewTokens ? amx_tile : tile<Bits, std::min(T, kFewTokens)>;
#else
template <int Bits, int T>
constexpr auto kTile = tile<Bits, T>;
#endif

template <int Bits, size_t... T>
constexpr auto integer_tiles(std::index_sequence<T...>) {
  return std::array{kTile<Bits, T + 1>...};
}

// A panel of 5 bits as one of 8.
inline void widen(const uint8_t* codes, int64_t groups, uint8_t* to) {
  for (; groups > 0; --groups, codes += 10 * kPanel * 4) {
    UNROLLED for (int step = 0; step < kGroup / 4; ++step) {
      for (int at = 0; at < kPanel * 4; at += sizeof(Bytes), to += sizeof(Bytes)) {
        store(to, weights_at<5>(codes + at, step / 8, step % 8));
      }
    }
  }
}

// One block of tokens, whose inputs stay in the cache while the panels stream past.
template <int Bits>
void multiply_integers(const Product& p, const Code* x, int64_t first, int64_t last, int64_t begin,
                       int64_t end) {
  constexpr int kLinesInHalf = Bits * kPanel * 4 / kLine, kNear = 4096;
  static constexpr auto few = integer_tiles<Bits>(std::make_index_sequence<kFewTokens>());
  static constexpr auto many = integer_tiles<8>(std::make_index_sequence<kTokens>());
  const bool is_widened = Bits == 5 && last - first > kFewTokens;
  const auto memory = is_widened ? lines_for(p.w.padded() * kPanel) : nullptr;
  const auto* tiles = last - first > kFewTokens ? many.data() : few.data();
  const int calls = (last - first + kTokens - 1) / kTokens * (kPanel / kWidth);
  const int64_t bytes = p.w.panel_bytes();
  alignas(kLine) uint32_t totals[kTokens][kPanel];
  alignas(kLine) float sums[kTokens][kPanel];

  for (int64_t panel = begin; panel < end; ++panel) {
    const uint8_t* codes = p.w.codes + panel * bytes;
    const float* scales = p.w.scales + 2 * panel * kPanel;
    // The next panel arrives at an even pace while this one is used.
    Prefetch prefetch{codes + bytes, codes + (panel + 1 < end ? 2 : 1) * bytes,
                      (kLinesInHalf + calls - 1) / calls};
    // Weights that are used once would only push the interpreter out of the caches. Intel's cores
    // are known to read more slowly this way.
    if (calls == 1 && !is_widened && is_amd()) {
      const int64_t stop = std::min(bytes + kNear, (end - panel) * bytes);
      prefetch = {codes + std::min<int64_t>(kNear, stop), codes + stop, kLinesInHalf, true};
    }
    if (is_widened) {
      widen(codes, p.w.groups(), reinterpret_cast<uint8_t*>(memory.get()));
      codes = reinterpret_cast<uint8_t*>(memory.get());
    }
    for (int64_t token = first; token < last; token += kTokens) {
      const int count = std::min<int64_t>(kTokens, last - token);
      for (int column = 0; column < kPanel; column += kWidth) {
        tiles[count - 1](x + token * p.w.padded(), codes, p.w.groups(), prefetch, totals, column);
      }
      for (int i = 0; i < kPanel; i += kLanes) {
        const Words bias = (Words)__builtin_convertvector(load<Floats>(scales + kPanel + i), Ints);
        for (int t = 0; t < count; ++t) {
          const Ints total = (Ints)(load<Words>(totals[t] + i) - bias * kBias);
          const Floats scale = load<Floats>(scales + i) * token_scales(p, x)[token + t];
          store(sums[t] + i, __builtin_convertvector(total, Floats) * scale);
        }
      }
      finish(p, sums, token, count, panel);
    }
  }
}
