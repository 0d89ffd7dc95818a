// The CPU kernel. kernels.cpp includes it once for each instruction set, after vectors.h and:
//
//   kTokens    the height of a register tile, whose width is two vectors
//   Code       how a rounded input is held
//   Dot<Bits>  sums, in each lane, the products of four weights with the same four inputs

constexpr int kVectors = 2;
constexpr int kLine = 64;
// Tokens that share one pass over the weights: few enough to stay in cache.
constexpr int64_t kBlock = 64 * kTokens;

// One group of one token. The scratch memory holds [tiles, groups, kTokens] of them.
struct Rounded {
  Code codes[kGroup];
  float scale;
  int32_t offset;  // cancels the bias of the weights' codes
};

int64_t scratch_bytes(const Product& p) {
  return (p.tokens + kTokens - 1) / kTokens * kTokens * p.groups() * sizeof(Rounded);
}

// Plain loops, which compilers vectorise.
inline void round_group(const float* __restrict x, int bits, Rounded* __restrict to) {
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
  to->offset = -total * (1 << (bits - 1));
}

void round(const Product& p, void* scratch, int64_t begin, int64_t end) {
  for (int64_t t = begin; t < end; ++t) {
    Rounded* to = static_cast<Rounded*>(scratch) + t / kTokens * kTokens * p.groups() + t % kTokens;
    const float* x = p.x + t * p.inputs;
    int64_t i = 0;
    for (; i + kGroup <= p.inputs; i += kGroup, to += kTokens) round_group(x + i, p.bits, to);
    if (i < p.inputs) {
      float padded[kGroup] = {};
      std::copy(x + i, x + p.inputs, padded);
      round_group(padded, p.bits, to);
    }
  }
}

inline Floats load_scales(const uint16_t* from) {
  Words wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = from[i];
  return (Floats)(wide << 16);
}

// The weights to ask for while computing: `lines` cache lines with each group.
struct Prefetch {
  const uint8_t *next, *end;
  int lines;
};

using Sums = float[kTokens][kPanel];

// T tokens times the two vectors of a panel's rows that start at `column`.
template <int Bits, int T>
void tile(const Rounded* x, const uint8_t* codes, const uint16_t* scales, int64_t groups,
          Prefetch& prefetch, Sums& sums, int column) {
  using D = Dot<Bits>;
  constexpr int kSteps = kGroup * Bits / 32;
  Floats total[T][kVectors] = {};
  Prefetch ahead = prefetch;
  for (; groups > 0; --groups, x += kTokens, codes += kSteps * kPanel * 4, scales += kPanel) {
    for (int i = 0; i < ahead.lines && ahead.next < ahead.end; ++i, ahead.next += kLine) {
      __builtin_prefetch(ahead.next, 0, 2);
    }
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
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats value = total[t][v];
      std::memcpy(sums[t] + column + v * kLanes, &value, sizeof value);
    }
  }
}

template <int Bits, size_t... T>
constexpr auto tiles_by_height(std::index_sequence<T...>) {
  return std::array{tile<Bits, T + 1>...};
}

// Whole panels take the first branch, whose size the compiler knows.
inline void copy_panel(const float* from, int64_t count, float* to) {
  if (count >= kPanel) {
    std::memcpy(to, from, kPanel * sizeof(float));
  } else {
    std::copy_n(from, count, to);
  }
}

inline void write(const Product& p, Sums& sums, int64_t token, int count, int64_t first) {
  float bias[kPanel] = {};
  if (p.bias) copy_panel(p.bias + first, p.outputs - first, bias);
  for (int t = 0; t < count; ++t) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const Floats y = activate(load<Floats>(sums[t] + i) + load<Floats>(bias + i), p.activation);
      std::memcpy(sums[t] + i, &y, sizeof y);
    }
    copy_panel(sums[t], p.outputs - first, p.y + (token + t) * p.outputs + first);
  }
}

template <int Bits>
void multiply_panels(const Product& p, const Rounded* x, int64_t begin, int64_t end) {
  static constexpr auto tiles = tiles_by_height<Bits>(std::make_index_sequence<kTokens>());
  constexpr int kGroupBytes = kGroup * kPanel * Bits / 8, kWidth = kVectors * kLanes;
  const int64_t groups = p.groups(), panel_bytes = groups * kGroupBytes;
  for (int64_t first = 0; first < p.tokens; first += kBlock) {
    const int64_t last = std::min(first + kBlock, p.tokens);
    const int calls = (last - first + kTokens - 1) / kTokens * (kPanel / kWidth);
    for (int64_t panel = begin; panel < end; ++panel) {
      const uint8_t* codes = p.codes + panel * panel_bytes;
      const uint16_t* scales = p.scales + panel * groups * kPanel;
      // The next panel arrives at an even pace while this one is used.
      Prefetch prefetch{codes + panel_bytes, p.codes + std::min(panel + 2, end) * panel_bytes,
                        (kGroupBytes / kLine + calls - 1) / calls};
      for (int64_t token = first; token < last; token += kTokens) {
        const int count = std::min<int64_t>(kTokens, last - token);
        alignas(kLine) Sums sums;
        for (int column = 0; column < kPanel; column += kWidth) {
          tiles[count - 1](x + token * groups, codes, scales, groups, prefetch, sums, column);
        }
        write(p, sums, token, count, panel * kPanel);
      }
    }
  }
}

void multiply(const Product& p, const void* scratch, int64_t begin, int64_t end) {
  const auto run = p.bits == 8 ? multiply_panels<8> : multiply_panels<4>;
  run(p, static_cast<const Rounded*>(scratch), begin, end);
}
