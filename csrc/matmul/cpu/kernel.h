// The CPU kernel. kernels.cpp includes it once for each instruction set, after vectors.h and:
//
//   kTokens       the height of a register tile, whose width is two vectors
//   kFloatTokens  the same for float weights, which need no sums by group
//   Code          how a rounded input is held
//   Dot<Bits>     sums, in each lane, the products of four weights with the same four inputs

constexpr int kVectors = 2;
constexpr int kLine = 64;

template <int Bits>
constexpr int kHeight = Bits == 32 ? kFloatTokens : kTokens;

// One group of one token. The scratch memory holds [tiles, groups, kHeight] of them.
template <int Bits>
struct Group {
  Code codes[kGroup];
  float scale;
  int32_t offset;  // cancels the bias of the weights' codes
};

template <>
struct Group<32> {
  float values[kGroup];
};

inline void fill(const float* x, Group<32>* to) { std::memcpy(to, x, sizeof *to); }

// Plain loops, which compilers vectorise.
template <int Bits>
inline void fill(const float* __restrict x, Group<Bits>* __restrict to) {
  // Compared as integers, a NaN wins, and so reaches the output. The floor is 2^-100.
  int32_t peak = 27 << 23;
  ROLLED for (int i = 0; i < kGroup; ++i) peak = std::max(peak, load<int32_t>(x + i) & INT32_MAX);
  const float scale = load<float>(&peak) / 127;
  int32_t total = 0;
  ROLLED for (int i = 0; i < kGroup; ++i) {
    const float shifted = x[i] / scale + kRounder;
    const int8_t code = static_cast<int8_t>(load<int32_t>(&shifted));
    to->codes[i] = code;
    total += code;
  }
  to->scale = scale;
  to->offset = -total * (1 << (Bits - 1));
}

template <int Bits>
void fill_tokens(const Product& p, Group<Bits>* scratch, int64_t begin, int64_t end) {
  constexpr int kRows = kHeight<Bits>;
  for (int64_t t = begin; t < end; ++t) {
    Group<Bits>* to = scratch + t / kRows * kRows * p.groups() + t % kRows;
    const float* x = p.x + t * p.inputs;
    int64_t i = 0;
    for (; i + kGroup <= p.inputs; i += kGroup, to += kRows) fill(x + i, to);
    if (i < p.inputs) {
      float padded[kGroup] = {};
      std::copy(x + i, x + p.inputs, padded);
      fill(padded, to);
    }
  }
}

inline Floats load_scales(const uint16_t* from) {
  Words wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = from[i];
  return (Floats)(wide << 16);
}

// The weights to ask for while computing: `lines` cache lines with each group, or with each eight
// inputs of float weights.
struct Prefetch {
  const uint8_t *next, *end;
  int lines;

  void advance() {
    for (int i = 0; i < lines && next < end; ++i, next += kLine) __builtin_prefetch(next, 0, 2);
  }
};

using Sums = float (*)[kPanel];  // a row for each token

// T tokens times the two vectors of a panel's rows that start at `column`.
template <int Bits, int T>
void tile(const Group<Bits>* x, const uint8_t* codes, const uint16_t* scales, int64_t groups,
          Prefetch& prefetch, Sums sums, int column) {
  using D = Dot<Bits>;
  constexpr int kSteps = kGroup * Bits / 32;
  Floats total[T][kVectors] = {};
  Prefetch ahead = prefetch;
  for (; groups > 0; --groups, x += kTokens, codes += kSteps * kPanel * 4, scales += kPanel) {
    ahead.advance();
    typename D::Sum sum[T][kVectors];
    UNROLLED for (int t = 0; t < T; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sum[t][v] = D::start(x[t].offset);
    }
    ROLLED for (int step = 0; step < kSteps; ++step) {
      UNROLLED for (int part = 0; part < 8 / Bits; ++part) {
        typename D::Weights w[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Words words = load<Words>(codes + (step * kPanel + column + v * kLanes) * 4);
          w[v] = D::prepare(Bits == 8 ? words : words >> 4 * part & 0x0f0f0f0f);
        }
        UNROLLED for (int t = 0; t < T; ++t) {
          const Code* four = x[t].codes + 4 * (part * kSteps + step);
          UNROLLED for (int v = 0; v < kVectors; ++v) sum[t][v] = D::add(sum[t][v], w[v], four);
        }
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats scale = load_scales(scales + column + v * kLanes);
      UNROLLED for (int t = 0; t < T; ++t) {
        total[t][v] += D::finish(sum[t][v], x[t].offset) * (scale * x[t].scale);
      }
    }
  }
  prefetch = ahead;
  UNROLLED for (int t = 0; t < T; ++t) {
    UNROLLED for (int v = 0; v < kVectors; ++v) store(sums[t] + column + v * kLanes, total[t][v]);
  }
}

// The registers hold one group's sums, so the totals are in memory, and it adds to them.
template <int T>
void float_tile(const Group<32>* x, const uint8_t* codes, const uint16_t*, int64_t groups,
                Prefetch& prefetch, Sums sums, int column) {
  Prefetch ahead = prefetch;
  for (; groups > 0; --groups, x += kFloatTokens) {
    Floats sum[T][kVectors] = {};
    const float* two_groups_on = reinterpret_cast<const float*>(x + 2 * kFloatTokens);
    ROLLED for (int eight = 0; eight < kGroup; eight += 8) {
      ahead.advance();
      UNROLLED for (int i = 0; i < 8; ++i, codes += kPanel * 4) {
        __builtin_prefetch(two_groups_on + (eight + i) * kFloatTokens);
        Floats w[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          w[v] = load<Floats>(codes + (column + v * kLanes) * 4);
        }
        UNROLLED for (int t = 0; t < T; ++t) {
          UNROLLED for (int v = 0; v < kVectors; ++v) sum[t][v] += w[v] * x[t].values[eight + i];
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

template <int Bits, size_t... T>
constexpr auto tiles_by_height(std::index_sequence<T...>) {
  if constexpr (Bits == 32) {
    return std::array{float_tile<T + 1>...};
  } else {
    return std::array{tile<Bits, T + 1>...};
  }
}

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
  const int64_t first = panel * N;
  float bias[N] = {};
  if (p.bias) copy_some<N>(p.bias + first, p.outputs - first, bias);
  for (int t = 0; t < count; ++t) {
    for (int i = 0; i < N; i += kLanes) {
      Floats y = activate(load<Floats>(sums[t] + i) + load<Floats>(bias + i), p.activation);
      if constexpr (N < kPanel) y *= load<Floats>(sums[t] + N + i);
      store(sums[t] + i, y);
    }
    copy_some<N>(sums[t], p.outputs - first, p.y + (token + t) * p.outputs + first);
  }
}

// One block of tokens. Its inputs and the weights in use must stay in the second cache, so with
// floats, which are four times the size, a band of panels goes through a chunk of groups at a time.
template <int Bits>
void multiply_panels(const Product& p, const Group<Bits>* x, int64_t first, int64_t begin,
                     int64_t end) {
  constexpr bool kIsFloat = Bits == 32;
  constexpr int kRows = kHeight<Bits>, kWidth = kVectors * kLanes, kBand = kIsFloat ? 12 : 1;
  constexpr int kGroupBytes = kGroup * kPanel * Bits / 8;
  constexpr int kLinesAtOnce = std::min(Bits, 8) * kPanel * 4 / kLine;
  static_assert(kTileTokens % kRows == 0);
  static constexpr auto tiles = tiles_by_height<Bits>(std::make_index_sequence<kRows>());
  const auto finish = p.is_gated ? write<kPanel / 2> : write<kPanel>;
  const int64_t groups = p.groups(), chunk = kIsFloat ? 24 : groups;
  const int64_t last = std::min(first + p.block(), p.tokens);
  const int calls = (last - first + kRows - 1) / kRows * (kPanel / kWidth);
  const auto codes = [&](int64_t panel, int64_t group) {
    return p.codes + (panel * groups + std::min(group, groups)) * kGroupBytes;
  };
  alignas(kLine) float totals[kBand][kIsFloat ? kBlock : kRows][kPanel];

  for (int64_t band = begin; band < end; band += kBand) {
    const int64_t band_end = std::min(band + kBand, end);
    for (int64_t group = 0; group < groups; group += chunk) {
      const bool is_last = group + chunk >= groups;
      for (int64_t panel = band; panel < band_end; ++panel) {
        // The next weights arrive at an even pace while these are used.
        const bool stays = panel + 1 < band_end;
        const int64_t next = stays || is_last ? panel + 1 : band;
        const int64_t from = stays ? group : is_last ? 0 : group + chunk;
        Prefetch prefetch{codes(next, from), codes(next, next < end ? from + chunk : from),
                          (kLinesAtOnce + calls - 1) / calls};
        const uint16_t* scales = kIsFloat ? nullptr : p.scales + panel * groups * kPanel;
        for (int64_t token = first; token < last; token += kRows) {
          const int count = std::min<int64_t>(kRows, last - token);
          const Sums sums = totals[panel - band] + (kIsFloat ? token - first : 0);
          if (kIsFloat && group == 0) std::memset(sums, 0, kRows * sizeof *sums);
          for (int column = 0; column < kPanel; column += kWidth) {
            tiles[count - 1](x + token * groups + group * kRows, codes(panel, group), scales,
                             std::min(chunk, groups - group), prefetch, sums, column);
          }
          if (is_last) finish(p, sums, token, count, panel);
        }
      }
    }
  }
}

template <int Bits>
int64_t bytes_for(const Product& p) {
  constexpr int kRows = kHeight<Bits>;
  return (p.tokens + kRows - 1) / kRows * kRows * p.groups() * sizeof(Group<Bits>);
}

int64_t scratch_bytes(const Product& p) {
  return p.bits == 32 ? bytes_for<32>(p) : p.bits == 8 ? bytes_for<8>(p) : bytes_for<4>(p);
}

void round(const Product& p, void* scratch, int64_t begin, int64_t end) {
  if (p.bits == 32) fill_tokens(p, static_cast<Group<32>*>(scratch), begin, end);
  if (p.bits == 8) fill_tokens(p, static_cast<Group<8>*>(scratch), begin, end);
  if (p.bits == 4) fill_tokens(p, static_cast<Group<4>*>(scratch), begin, end);
}

void multiply(const Product& p, const void* x, int64_t begin, int64_t end) {
  const int64_t panels = p.panels();
  for (int64_t block = begin / panels; block * panels < end; ++block) {
    const int64_t first = block * p.block(), from = std::max<int64_t>(begin - block * panels, 0);
    const int64_t to = std::min(end - block * panels, panels);
    if (p.bits == 32) multiply_panels(p, static_cast<const Group<32>*>(x), first, from, to);
    if (p.bits == 8) multiply_panels(p, static_cast<const Group<8>*>(x), first, from, to);
    if (p.bits == 4) multiply_panels(p, static_cast<const Group<4>*>(x), first, from, to);
  }
}
