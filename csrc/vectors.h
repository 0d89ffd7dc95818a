// Vectors of kLanes, and functions on them. Included once for each instruction set.

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef int8_t Bytes __attribute__((vector_size(kLanes * 4)));

template <typename V>
inline V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
inline void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 3 << 22;

// e^-|x|, to 2 ulp down to e^-80, and then 0: Intel's cores take a hundred cycles over a denormal.
inline Floats decay(Floats x) {
  x = (Floats)((Words)x | 0x80000000u);
  const Ints is_tiny = x < -80.f;
  x = is_tiny ? Floats{} : x;
  const Floats shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  const Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = Floats{} + 1.f / 5040;
  UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * rest + term;
  }
  return is_tiny ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

inline Floats sigmoid(Floats x) {
  const Floats e = decay(x);
  return (x < 0 ? e : Floats{} + 1) / (1 + e);
}

// The normal distribution function to 1e-7, by Abramowitz and Stegun's 26.2.17.
inline Floats normal_cdf(Floats x) {
  const Floats t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  Floats series = {};
  UNROLLED for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.31938153f}) {
    series = (series + term) * t;
  }
  const Floats tail = 0.39894228f * decay(0.5f * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}
