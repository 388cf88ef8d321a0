// SIMD vectors for the instruction set DP_ISA, with loads and stores that convert between dtypes.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::simd::DP_ISA_NAME {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

constexpr int kVectorBytes = DP_ISA >= DP_AVX512 ? 64 : DP_ISA == DP_AVX2 ? 32 : 16;

template <typename T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

template <typename T, int lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(lanes * sizeof(T))));
};

template <typename T>
using Vec = typename VectorType<T, kLanes<T>>::type;
using Floats = Vec<float>;
using Halves = VectorType<uint16_t, kLanes<float>>::type;  // One 16-bit value for each float lane.

template <typename V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

// Calls `body` with a value of this dtype. The bfloat16 instructions serve no other dtype.
template <typename Body>
void dispatch_dtype([[maybe_unused]] ScalarType dtype, const Body& body) {
  if constexpr (DP_ISA == DP_AVX512_BF16) {
    body(BFloat16{});
  } else {
    dispatch_floating(dtype, body);
  }
}

template <typename T>
DP_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Where either lane is NaN, these two return the lane of `b`.
template <typename V>
DP_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <typename V>
DP_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <typename V, size_t... lane>
DP_INLINE V lane_numbers(std::index_sequence<lane...>) {
  return V{LaneOf<V>(lane)...};
}

// Returns `v` with zeros in the lanes from `count` on.
template <typename V>
DP_INLINE V keep_first(V v, int64_t count) {
  using T = LaneOf<V>;
  return lane_numbers<V>(std::make_index_sequence<kLanes<T>>{}) < T(count) ? v : V{};
}

// Adds the halves of `v` until `lanes` sums are left.
template <int lanes, typename V>
DP_INLINE auto fold(const V& v) {
  constexpr int kCount = sizeof(V) / sizeof(LaneOf<V>);
  if constexpr (kCount == lanes) {
    return v;
  } else {
    typename VectorType<LaneOf<V>, kCount / 2>::type halves[2];
    memcpy(halves, &v, sizeof(V));
    return fold<lanes>(halves[0] + halves[1]);
  }
}

// Returns the sum of the lanes, which are added in a fixed order.
template <typename V>
DP_INLINE LaneOf<V> sum_lanes(V v) {
  const auto pair = fold<2>(v);
  return pair[0] + pair[1];
}

// Alternates the lanes of `a` and `b`, starting with lane `first` of each.
template <size_t first, typename V, size_t... lane>
DP_INLINE V interleave(V a, V b, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * sizeof...(lane))...);
#else
  using Indices = decltype(a < b);
  return __builtin_shuffle(a, b, Indices{(first + lane / 2 + lane % 2 * sizeof...(lane))...});
#endif
}

// Transposes a square matrix that is held as one vector for each row.
template <typename V, size_t size>
DP_INLINE void transpose(V (&rows)[size]) {
  constexpr auto kEach = std::make_index_sequence<size>{};
  DP_UNROLL
  for (size_t round = 1; round < size; round *= 2) {
    V mixed[size];
    DP_UNROLL
    for (size_t i = 0; i < size / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + size / 2], kEach);
      mixed[2 * i + 1] = interleave<size / 2>(rows[i], rows[i + size / 2], kEach);
    }
    DP_UNROLL
    for (size_t i = 0; i < size; ++i) rows[i] = mixed[i];
  }
}

// Reads the first `bytes` of a vector, and no memory beyond them. The other bytes are zero.
template <typename V>
DP_INLINE V load_bytes(const void* from, size_t bytes) {
  V v = {};
  if (bytes == sizeof(V)) return memcpy(&v, from, sizeof(V)), v;
#if DP_ISA >= DP_AVX512
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8((1u << bytes) - 1, from));
#elif DP_ISA == DP_AVX2
  if constexpr (sizeof(V) == 32) {
    const auto mask = Vec<int>{0, 4, 8, 12, 16, 20, 24, 28} < int(bytes);
    return V(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(mask)));
  }
#endif
  V partial = {};
  return memcpy(&partial, from, bytes), partial;
}

// Writes the first `bytes` of a vector, and no memory beyond them.
template <typename V>
DP_INLINE void store_bytes(void* to, V v, size_t bytes) {
  if (bytes == sizeof(V)) return void(memcpy(to, &v, sizeof(V)));
#if DP_ISA >= DP_AVX512
  if constexpr (sizeof(V) == 64) {
    return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, __m512i(v));
  }
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, __m256i(v));
#elif DP_ISA == DP_AVX2
  if constexpr (sizeof(V) == 32) {
    const auto mask = Vec<int>{0, 4, 8, 12, 16, 20, 24, 28} < int(bytes);
    return _mm256_maskstore_ps(static_cast<float*>(to), __m256i(mask), __m256(v));
  }
#endif
  const V partial = v;
  memcpy(to, &partial, bytes);
}

DP_INLINE Floats widen(Halves bits, BFloat16) {
#if DP_ISA >= DP_AVX512
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(__m256i(bits)), 16));
#elif DP_ISA == DP_AVX2
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(bits)), 16));
#else
  return Floats(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
#endif
}

DP_INLINE Floats widen(Halves bits, Half) {
#if DP_ISA >= DP_AVX512
  return _mm512_cvtph_ps(__m256i(bits));
#elif DP_ISA == DP_AVX2
  return _mm256_cvtph_ps(__m128i(bits));
#else
  Floats v = {};
  for (int i = 0; i < kLanes<float>; ++i) v[i] = Half(bits[i], Half::from_bits());
  return v;
#endif
}

// Both versions of `narrow` round to the nearest value, and break ties to even.
DP_INLINE Halves narrow(Floats v, BFloat16) {
#if DP_ISA == DP_AVX512_BF16
  return Halves(_mm512_cvtneps_pbh(v));
#else
  const auto bits = Vec<uint32_t>(v);
  const Vec<uint32_t> rounded = v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
#if DP_ISA == DP_AVX512
  return Halves(_mm512_cvtepi32_epi16(__m512i(rounded)));
#elif DP_ISA == DP_AVX2
  const __m256i both = __m256i(rounded);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(rounded, Halves);
#endif
#endif
}

DP_INLINE Halves narrow(Floats v, Half) {
#if DP_ISA >= DP_AVX512
  return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif DP_ISA == DP_AVX2
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  Halves bits = {};
  for (int i = 0; i < kLanes<float>; ++i) bits[i] = Half(v[i]).x;
  return bits;
#endif
}

// Loads `count` values, which need no alignment. The lanes from `count` on are zero.
template <typename Stored>
DP_INLINE Vec<Widened<Stored>> load(const Stored* from, int64_t count = kLanes<Widened<Stored>>) {
  if constexpr (sizeof(Stored) == 2) {
    return widen(load_bytes<Halves>(from, count * sizeof(Stored)), Stored{});
  } else {
    return load_bytes<Vec<Stored>>(from, count * sizeof(Stored));
  }
}

// Stores the first `count` lanes, rounded to `Stored`.
template <typename Stored>
DP_INLINE void store(Stored* to, Vec<Widened<Stored>> v, int64_t count = kLanes<Widened<Stored>>) {
  if constexpr (sizeof(Stored) == 2) {
    store_bytes(to, narrow(v, Stored{}), count * sizeof(Stored));
  } else {
    store_bytes(to, v, count * sizeof(Stored));
  }
}

// Returns 2^f for f in [0, 1], and exactly 1 at 0. The float coefficients are minimax fits, whose
// relative error is 9e-8, or 9e-5 if `coarse`. Doubles use the Taylor series.
template <bool coarse, typename V>
DP_INLINE V exp2_fraction(V f) {
  if constexpr (std::is_same_v<LaneOf<V>, double>) {
    V sum = splat(1.0);
    DP_UNROLL
    for (int k = 16; k > 0; --k) sum = 1 + sum * (f * (M_LN2 / k));
    return sum;
  } else if constexpr (coarse) {
    return 1 + f * (0.695116792f + f * (0.227644965f + f * 0.0770670656f));
  } else {
    const V high = 0.0557999137f + f * (0.00901702952f + f * 0.00186713045f);
    return 1 + f * (0.693151312f + f * (0.24016445f + f * high));
  }
}

// Returns 2^x, for infinite x too, and keeps NaN. A subnormal result may be zero instead.
template <bool coarse = false, typename V>
DP_INLINE V exp2(V x) {
  using T = LaneOf<V>;
#if DP_ISA >= DP_AVX512
  if constexpr (std::is_same_v<T, float>) {
    const V fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(exp2_fraction<coarse>(fraction), x);
  }
#endif
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr T kRounder = T(3) * T(int64_t(1) << (kMantissaBits - 1)) + kBias;
  x = min(splat(T(kBias + 1.25)), max(splat(T(0.25 - kBias)), x));
  const V shifted = (x - T(0.5)) + kRounder;
  using Bits = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  return exp2_fraction<coarse>(x - (shifted - kRounder)) * V(Bits(shifted) << kMantissaBits);
}

}  // namespace dp::simd::DP_ISA_NAME
