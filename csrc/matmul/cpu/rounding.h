// Rotating and rounding a row, of inputs or of weights. Part of kernel.h.

// Each stage is written alike on every instruction set, so all give the same bits.
template <int Stride = 1>
inline Floats mix_lanes(Floats x) {
  if constexpr (Stride == kLanes) {
    return x;
  } else {
    Floats other, sign;
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      other[i] = x[i ^ Stride], sign[i] = i & Stride ? -1 : 1;
    }
    return mix_lanes<2 * Stride>(other + sign * x);
  }
}

inline void mix_four(Floats (&x)[4]) {
  const Floats a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
}

// As dlmengine/layers/hadamard.py, in place. `to` has w.padded() floats.
inline void rotate(const Matrix& w, float* to) {
  const int64_t padded = w.padded(), size = w.rotated();
  for (int64_t i = 0; i < padded; i += 4 * kLanes) {
    Floats x[4];
    UNROLLED for (int j = 0; j < 4; ++j) x[j] = mix_lanes(load<Floats>(to + i + j * kLanes));
    mix_four(x);
    UNROLLED for (int j = 0; j < 4; ++j) store(to + i + j * kLanes, x[j]);
  }
  int64_t stride = 4 * kLanes;
  for (; 4 * stride <= size; stride *= 4) {
    for (float* block = to; block < to + padded; block += 4 * stride) {
      for (float* at = block; at < block + stride; at += kLanes) {
        Floats x[4];
        UNROLLED for (int j = 0; j < 4; ++j) x[j] = load<Floats>(at + j * stride);
        mix_four(x);
        UNROLLED for (int j = 0; j < 4; ++j) store(at + j * stride, x[j]);
      }
    }
  }
  for (float* block = to; stride < size && block < to + padded; block += size) {
    for (float* at = block; at < block + stride; at += kLanes) {
      const Floats a = load<Floats>(at), b = load<Floats>(at + stride);
      store(at, a + b), store(at + stride, a - b);
    }
  }
}

// The rest are plain loops, which compilers vectorise.

inline void rotate_with_gains(const float* from, const Matrix& w, float* __restrict to) {
  for (int64_t i = 0; i < w.inputs; ++i) to[i] = from[i] * w.gains[i];
  std::fill(to + w.inputs, to + w.padded(), 0.f);
  rotate(w, to);
}

// Compared as integers, a NaN wins, and so reaches the output. The floor is 2^-100.
inline float peak_of(const float* x, int64_t count) {
  int32_t peak = 27 << 23;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, load<int32_t>(x + i) & INT32_MAX);
  return load<float>(&peak);
}

inline int32_t nearest(float x) {
  const float shifted = x + kRounder;
  return static_cast<int16_t>(load<int32_t>(&shifted));
}

// Returns the scale, as does the next.
inline float round_to_8_bits(const float* __restrict x, int64_t count,
                             int8_t* __restrict integers) {
  const float scale = peak_of(x, count) / 127;
  for (int64_t i = 0; i < count; ++i) integers[i] = nearest(x[i] / scale);
  return scale;
}

// The sum of term(i), in an order that the width of the vectors does not change.
template <typename Term>
inline float sum_of(int64_t count, Term term) {
  float sums[kGroup] = {};
  for (int64_t i = 0; i < count; i += kGroup) {
    for (int j = 0; j < kGroup; ++j) sums[j] += term(i + j);
  }
  for (int half = kGroup / 2; half > 0; half /= 2) {
    for (int j = 0; j < half; ++j) sums[j] += sums[half + j];
  }
  return sums[0];
}

inline float round_to_5_bits(float* __restrict x, int64_t count, int8_t* __restrict integers,
                             uint8_t* __restrict codes) {
  const float peak = peak_of(x, count);
  for (int64_t i = 0; i < count; ++i) x[i] /= peak;  // so that no square overflows
  const float deviation = std::sqrt(sum_of(count, [&](int64_t i) { return x[i] * x[i]; }) / count);
  // A row that is far from normal has its largest weight cut by no more than 30%.
  const float half_steps = 2 * std::min(kDeviation / deviation, 180.f);
  for (int64_t first = 0; first < count; first += kGroup, codes += kGroup * 5 / 8) {
    uint8_t size[kGroup], index[kGroup], is_negative[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      size[i] = std::min(nearest(std::abs(x[first + i]) * half_steps - 0.499f), 255);
      is_negative[i] = x[first + i] < 0;
    }
    ROLLED for (int i = 0; i < kGroup; ++i) {
      uint8_t at = 0, level = kLevels[0];
      UNROLLED for (int j = 1; j < 16; ++j) {
        const uint8_t is_past = -(size[i] >= uint8_t(kLevels[j - 1] + kLevels[j]));
        at -= is_past, level += is_past & uint8_t(kLevels[j] - kLevels[j - 1]);
      }
      index[i] = at, integers[first + i] = is_negative[i] ? -level : level;
    }
    for (int i = 0; i < 32; ++i) codes[i] = index[i] | index[32 + i] << 4;
    for (int half = 0; half < 2; ++half) {
      uint32_t signs = 0;
      for (int j = 0; j < 8; ++j) signs |= load<uint32_t>(is_negative + 32 * half + 4 * j) << j;
      std::memcpy(codes + 32 + 4 * half, &signs, 4);
    }
  }
  // By least squares.
  return peak * sum_of(count, [&](int64_t i) { return x[i] * integers[i]; }) /
         sum_of(count, [&](int64_t i) { return float(integers[i] * integers[i]); });
}

inline std::unique_ptr<Line[]> lines_for(int64_t bytes) {
  return std::unique_ptr<Line[]>(new Line[(bytes + kLine - 1) / kLine]);
}

void pack(const float* from, const Matrix& w, int64_t begin, int64_t end) {
  const int64_t padded = w.padded(), row_bytes = padded * w.bits / 8;
  const auto memory = lines_for(padded * (sizeof(float) + 1) + kPanel * (row_bytes + kLine));
  float* x = reinterpret_cast<float*>(memory.get());
  int8_t* integers = reinterpret_cast<int8_t*>(x + padded);
  // A line apart, or the rows of a panel would compete for one set of the cache.
  const auto own = [&](int row) {
    return reinterpret_cast<uint8_t*>(integers + padded) + row * (row_bytes + kLine);
  };
  for (int64_t panel = begin; panel < end; ++panel) {
    for (int i = 0; i < kPanel; ++i) {
      const int64_t row = panel * kPanel + i;
      float scale = 0;
      int32_t sum = 0;
      if (row >= w.rows || w.bits == 32) {
        std::memset(own(i), 0, row_bytes);
        if (row < w.rows) std::memcpy(own(i), from + row * w.inputs, w.inputs * sizeof(float));
      } else {
        int8_t* rounded = w.bits == 8 ? reinterpret_cast<int8_t*>(own(i)) : integers;
        rotate_with_gains(from + row * w.inputs, w, x);
        scale = w.bits == 8 ? round_to_8_bits(x, padded, rounded)
                            : round_to_5_bits(x, padded, rounded, own(i));
        for (int64_t j = 0; j < padded; ++j) sum += rounded[j];
      }
      if (w.bits == 32) continue;
      w.scales[2 * panel * kPanel + i] = scale / w.rotated();
      w.scales[(2 * panel + 1) * kPanel + i] = sum;
    }
    uint8_t* to = w.codes + panel * w.panel_bytes();
    for (int64_t at = 0; at < row_bytes; at += 4) {
      for (int i = 0; i < kPanel; ++i, to += 4) std::memcpy(to, own(i) + at, 4);
    }
  }
}

void unpack_row(const Matrix& w, int64_t row, float* to) {
  const uint8_t* group = w.codes + row / kPanel * w.panel_bytes() + row % kPanel * 4;
  const auto memory = lines_for(w.padded() * sizeof(float));
  float* x = reinterpret_cast<float*>(memory.get());
  for (float* own = x; own < x + w.padded(); own += kGroup, group += 2 * w.bits * kPanel * 4) {
    uint8_t bytes[kGroup * 4];
    for (int n = 0; n < 2 * w.bits; ++n) std::memcpy(bytes + 4 * n, group + n * kPanel * 4, 4);
    if (w.bits == 32) std::memcpy(own, bytes, sizeof bytes);
    for (int i = 0; w.bits == 8 && i < kGroup; ++i) own[i] = static_cast<int8_t>(bytes[i]);
    for (int i = 0; w.bits == 5 && i < kGroup; ++i) {
      const int is_negative = bytes[32 + i / 32 * 4 + i % 4] >> (i % 32 / 4) & 1;
      own[i] = kLevels[bytes[i % 32] >> (i / 32 * 4) & 15] * (1 - 2 * is_negative);
    }
  }
  if (w.bits == 32) return void(std::copy_n(x, w.inputs, to));
  rotate(w, x);
  const float scale = w.scales[row / kPanel * 2 * kPanel + row % kPanel];
  for (int64_t i = 0; i < w.inputs; ++i) to[i] = x[i] * w.gains[i] * scale;
}
