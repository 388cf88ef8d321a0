// The register-blocked matrix product from which all of attention's products are built.
//
// Operands are arrays of words. A word is one float or double, except with the bfloat16 dot-product
// instruction. There it has the size of a float, and holds two bfloat16 values that are neighbours
// along the axis being summed over.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;

constexpr int64_t kPerWord = DP_ISA == DP_AVX512_BF16 ? 2 : 1;

// The type of the values within a word of type T.
template <typename T>
using Element = std::conditional_t<kPerWord == 2, BFloat16, T>;

// A product computes a multiple of this many rows, and so reads that many rows of its left operand.
constexpr int64_t kRowUnit = 4;

// A row-major matrix of words, in scratch memory. Its rows are aligned and padded to whole vectors.
template <typename T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : stride_(padded(columns)), memory_(round_up(rows, kLanes<float>) * stride_ * sizeof(T)) {}

  int64_t stride() const { return stride_; }
  T* row(int64_t i) const { return data_ + i * stride_; }
  Vec<T>* vectors(int64_t i) const { return reinterpret_cast<Vec<T>*>(row(i)); }
  Element<T>* elements(int64_t i) const { return reinterpret_cast<Element<T>*>(row(i)); }
  void clear(int64_t rows, int64_t first = 0) const {
    memset(row(first), 0, rows * stride_ * sizeof(T));
  }

 private:
  // Rows that are a multiple of 512 bytes apart would compete for a few sets of the L1 cache.
  static int64_t padded(int64_t columns) {
    const int64_t whole = round_up(columns, kLanes<T>);
    return whole * sizeof(T) % 512 ? whole : whole + 64 / sizeof(T);
  }

  const int64_t stride_;
  const simd::Scratch memory_;
  T* const data_ = memory_.template as<T>();
};

// The left operand of a product, whose word (i, k) is data[i * per_row + k * per_step].
template <typename T>
struct Left {
  const T* data;
  int64_t per_row, per_step;
};

template <typename T>
Left<T> rows_of(const Matrix<T>& m, int64_t first = 0) {
  return {m.row(first), m.stride(), 1};
}

// Returns `sum` plus the product of the words in each lane of `a` and `b`.
template <typename V>
DP_INLINE V dot(V sum, V a, V b) {
#if DP_ISA == DP_AVX512_BF16
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
  return sum + a * b;
#endif
}

// Stores the vectors of rows `i` and `i + 1` at vector `j`, in a matrix whose rows will be summed
// over. `i` must be even.
template <typename T>
DP_INLINE void store_row_pair(const Matrix<T>& m, int64_t i, int64_t j, Vec<T> a, Vec<T> b) {
#if DP_ISA == DP_AVX512_BF16
  constexpr Vec<uint16_t> kInterleave = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                         21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                         11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  const __m512i both = __m512i(_mm512_cvtne2ps_pbh(b, a));
  m.vectors(i >> 1)[j] = Floats(_mm512_permutexvar_epi16(__m512i(kInterleave), both));
#else
  m.vectors(i)[j] = a, m.vectors(i + 1)[j] = b;
#endif
}

// Computes `rows` x `vectors` of a product in registers, starting at row `top` and vector `left`.
template <int rows, int vectors, typename T, typename Finish>
DP_INLINE void multiply_tile(const Left<T> a, const Matrix<T>& b, int64_t top, int64_t left,
                             int64_t depth, const Finish& finish) {
  Vec<T> sums[rows][vectors] = {};
  const T *from_a = a.data + top * a.per_row, *from_b = b.row(0) + left * kLanes<T>;
  const int64_t b_stride = b.stride();
  do {
    DP_UNROLL
    for (int i = 0; i < rows; ++i) {
      const Vec<T> factor = splat(from_a[i * a.per_row]);
      DP_UNROLL
      for (int j = 0; j < vectors; ++j) {
        sums[i][j] = dot(sums[i][j], factor, reinterpret_cast<const Vec<T>*>(from_b)[j]);
      }
    }
    from_a += a.per_step, from_b += b_stride;
  } while (--depth);
  DP_UNROLL
  for (int j = 0; j < vectors; ++j) {
    DP_UNROLL
    for (int i = 0; i < rows; i += 2) finish(top + i, left + j, sums[i][j], sums[i + 1][j]);
  }
}

// Computes a panel of `width` vectors, where `width` is at most `vectors`.
template <int vectors, typename T, typename Finish>
[[gnu::noinline, gnu::flatten]] void multiply_panel(const Left<T> a, const Matrix<T>& b,
                                                    int64_t rows, int64_t left, int64_t width,
                                                    int64_t depth, Prefetcher& prefetcher,
                                                    const Finish finish) {
  if constexpr (vectors > 1) {
    if (width < vectors)
      return multiply_panel<vectors - 1>(a, b, rows, left, width, depth, prefetcher, finish);
  }
  int64_t top = 0;
  // A narrow panel needs taller tiles, to have enough independent sums to hide the latency.
  if constexpr (vectors <= (DP_ISA >= DP_AVX512 ? 2 : 1)) {
    for (; top + kRowUnit < rows; top += 2 * kRowUnit) {
      prefetcher.issue(6 * kRowUnit);
      multiply_tile<2 * kRowUnit, vectors>(a, b, top, left, depth, finish);
    }
  }
  for (; top < rows; top += kRowUnit) {
    prefetcher.issue(3 * kRowUnit);
    multiply_tile<kRowUnit, vectors>(a, b, top, left, depth, finish);
  }
}

// Multiplies `a`, of `rows` x `depth` values, by `b`, of `depth` x `columns` values. The product is
// not stored. Instead, finish(i, j, upper, lower) receives vector j of rows i and i + 1, for every
// even i. `depth` must be positive. The prefetcher's queue is worked off between the tiles.
template <typename T, typename Finish>
DP_INLINE void multiply(const Left<T> a, const Matrix<T>& b, int64_t rows, int64_t columns,
                        int64_t depth, Prefetcher& prefetcher, const Finish& finish) {
  // The sums of a tile take 24 of AVX-512's 32 registers, and otherwise 12 of 16.
  constexpr int kPanel = DP_ISA >= DP_AVX512 ? 6 : 3;
  const int64_t vectors = ceil_div(columns, kLanes<T>), words = ceil_div(depth, kPerWord);
  for (int64_t left = 0, width; left < vectors; left += width) {
    // This avoids ending on a panel of one vector, which is the slowest kind.
    width = vectors - left == kPanel + 1 ? kPanel - 1 : lesser<int64_t>(kPanel, vectors - left);
    multiply_panel<kPanel>(a, b, rows, left, width, words, prefetcher, finish);
  }
}

}  // namespace dp::attention::DP_ISA_NAME
