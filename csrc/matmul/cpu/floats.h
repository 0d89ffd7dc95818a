// The product with float weights. Part of kernel.h.

static_assert(kTileTokens % kFloatTokens == 0);

inline void copy_tokens(const Product& p, float* scratch, int64_t begin, int64_t end) {
  for (int64_t t = begin; t < end; ++t) {
    float* to = first_group<float, kFloatTokens>(scratch, p, t);
    for (int64_t i = 0; i < p.w.inputs; i += kGroup, to += kFloatTokens * kGroup) {
      if (i + kGroup > p.w.inputs) std::fill_n(to, kGroup, 0.f);
      copy_some<kGroup>(p.x + t * p.w.inputs + i, p.w.inputs - i, to);
    }
  }
}

// T tokens times the two vectors of a panel's rows that start at `column`. The registers hold one
// group's sums, so the totals are in memory, and it adds to them.
template <int T>
void float_tile(const float* x, const uint8_t* codes, int64_t groups, Prefetch& prefetch, Sums sums,
                int column) {
  Prefetch ahead = prefetch;
  for (; groups > 0; --groups, x += kFloatTokens * kGroup) {
    Floats sum[T][kVectors] = {};
    ROLLED for (int eight = 0; eight < kGroup; eight += 8) {
      ahead.advance();
      UNROLLED for (int i = 0; i < 8; ++i, codes += kPanel * 4) {
        __builtin_prefetch(x + (kGroup + eight + i) * kFloatTokens);
        Floats w[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          w[v] = load<Floats>(codes + (column + v * kLanes) * 4);
        }
        UNROLLED for (int t = 0; t < T; ++t) {
          UNROLLED for (int v = 0; v < kVectors; ++v) sum[t][v] += w[v] * x[t * kGroup + eight + i];
        }
      }
    }
    UNROLLED for (int t = 0; t < T; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* total = sums[t] + column + v * kLanes;
        store(total, load<Floats>(total) + sum[t][v]);
      }
    }
  }
  prefetch = ahead;
}

template <size_t... T>
constexpr auto float_tiles(std::index_sequence<T...>) {
  return std::array{float_tile<T + 1>...};
}

// One block of tokens. Its inputs and the weights in use must stay in the second cache, so a band
// of panels goes through a chunk of groups at a time.
inline void multiply_floats(const Product& p, const float* x, int64_t first, int64_t last,
                            int64_t begin, int64_t end) {
  constexpr int64_t kBand = 12, kChunk = 12;
  constexpr int kLinesInEight = 8 * kPanel * 4 / kLine;
  static constexpr auto tiles = float_tiles(std::make_index_sequence<kFloatTokens>());
  const int64_t groups = p.w.groups();
  const int calls = (last - first + kFloatTokens - 1) / kFloatTokens * (kPanel / kWidth);
  const auto codes = [&](int64_t panel, int64_t group) {
    return p.w.codes + (panel * groups + std::min(group, groups)) * kGroup * kPanel * 4;
  };
  alignas(kLine) float totals[kBand][kBlock][kPanel];

  for (int64_t band = begin; band < end; band += kBand) {
    const int64_t band_end = std::min(band + kBand, end);
    for (int64_t group = 0; group < groups; group += kChunk) {
      const bool is_last = group + kChunk >= groups;
      for (int64_t panel = band; panel < band_end; ++panel) {
        // The next weights arrive at an even pace while these are used.
        const bool stays = panel + 1 < band_end;
        const int64_t next = stays || is_last ? panel + 1 : band;
        const int64_t from = stays ? group : is_last ? 0 : group + kChunk;
        Prefetch prefetch{codes(next, from), codes(next, next < end ? from + kChunk : from),
                          (kLinesInEight + calls - 1) / calls};
        for (int64_t token = first; token < last; token += kFloatTokens) {
          const int count = std::min<int64_t>(kFloatTokens, last - token);
          const Sums sums = totals[panel - band] + (token - first);
          if (group == 0) std::memset(sums, 0, kFloatTokens * sizeof *sums);
          for (int column = 0; column < kPanel; column += kWidth) {
            tiles[count - 1](x + (token * groups + group * kFloatTokens) * kGroup,
                             codes(panel, group), std::min(kChunk, groups - group), prefetch, sums,
                             column);
          }
          if (is_last) finish(p, sums, token, count, panel);
        }
      }
    }
  }
}
