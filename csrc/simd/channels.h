// A block of one row's channels, held in SIMD registers. common/channels.cuh offers the same
// interface on the GPU, so a kernel that gathers or scatters rows is written once for both.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "simd/vector.h"

namespace dp::simd::DP_ISA_NAME {

// A row belongs to a group of threads, which on the CPU has one member.
constexpr int kGroupSize = 1;
DP_INLINE int group_rank() { return 0; }

template <typename Real>
DP_INLINE Real group_sum(Real x) {
  return x;
}

// The most vectors in a block, for a kernel that holds many blocks at once and for one that holds
// two or three.
constexpr int kShortBlock = 4, kLongBlock = DP_ISA >= DP_AVX512 ? 8 : 5;

// Rows that do not exist are read from here, which spares a branch. Nothing writes to it.
alignas(64) inline char zero_row[kLongBlock * kVectorBytes];

// `count` channels in `kVectors` vectors. The last is partly used if `kPartial`.
template <typename Real, int kVectors, bool kPartial>
struct Channels {
  using V = Vec<Real>;
  static constexpr int kStep = kLanes<Real>;
  V part[kVectors];

  static DP_INLINE int64_t lanes_in(int k, int count) {
    return kPartial && k == kVectors - 1 ? count - k * kStep : kStep;
  }

  template <typename Stored>
  static DP_INLINE Channels load(const Stored* row, int count) {
    Channels x;
    DP_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      x.part[k] = DP_ISA_NAME::load(row + k * kStep, lanes_in(k, count));
    }
    return x;
  }

  // Returns zeros unless the row exists.
  template <typename Stored>
  static DP_INLINE Channels load_if(bool exists, const Stored* row, int count) {
    return load(select(exists, row, reinterpret_cast<const Stored*>(zero_row)), count);
  }

  // The row need not exist.
  static DP_INLINE void prefetch(const Real* rows, int64_t offset) {
    const uintptr_t row = uintptr_t(rows) + offset * sizeof(Real);
    DP_UNROLL
    for (int byte = 0; byte < int(sizeof(part)) + 64 * kPartial; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(row + byte));
    }
  }

  template <typename Stored>
  DP_INLINE void store(Stored* row, int count) const {
    DP_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      DP_ISA_NAME::store(row + k * kStep, part[k], lanes_in(k, count));
    }
  }

  DP_INLINE Channels operator*(Real scale) const {
    Channels x;
    DP_UNROLL
    for (int k = 0; k < kVectors; ++k) x.part[k] = part[k] * scale;
    return x;
  }

  DP_INLINE Channels operator+(const Channels& other) const {
    Channels x;
    DP_UNROLL
    for (int k = 0; k < kVectors; ++k) x.part[k] = part[k] + other.part[k];
    return x;
  }

  DP_INLINE Real dot(const Channels& other) const { return sum_lanes(products(other)); }

  // Adds the dot product with each of four blocks to `totals`.
  DP_INLINE void add_dots(const Channels (&others)[4], Real* totals) const {
    const V a = products(others[0]), b = products(others[1]);
    const V c = products(others[2]), d = products(others[3]);
    if constexpr (kStep < 4) {
      totals[0] += sum_lanes(a), totals[1] += sum_lanes(b);
      totals[2] += sum_lanes(c), totals[3] += sum_lanes(d);
    } else {
      typename VectorType<Real, 4>::type sums;
      memcpy(&sums, totals, sizeof(sums));
      sums += fold<4>(zip(zip(a, c), zip(b, d)));
      memcpy(totals, &sums, sizeof(sums));
    }
  }

  // Returns `a` or `b` with no branch, which the compiler would otherwise be free to use.
  template <typename T>
  static DP_INLINE T* select(bool is_a, T* a, T* b) {
    asm("" : "+r"(a), "+r"(b));
    return __builtin_expect_with_probability(is_a, true, 0.5) ? a : b;
  }

 private:
  DP_INLINE V products(const Channels& other) const {
    V sum = part[0] * other.part[0];
    DP_UNROLL
    for (int k = 1; k < kVectors; ++k) sum += part[k] * other.part[k];
    return sum;
  }

  // Halves the number of terms in each of two vectors, and alternates their lanes.
  static DP_INLINE V zip(V a, V b) {
    constexpr auto kEach = std::make_index_sequence<kStep>{};
    return interleave<0>(a, b, kEach) + interleave<kStep / 2>(a, b, kEach);
  }
};

// Calls body(zeros, first, count) for each block of a row of `width` channels. `zeros` has the
// `Channels` type that holds the `count` channels from `first`.
template <typename Real, int kVectors, typename Body>
DP_INLINE void each_block(int64_t width, const Body& body, int64_t first = 0) {
  constexpr int kFull = kVectors * kLanes<Real>;
  for (; width - first >= kFull; first += kFull) {
    body(Channels<Real, kVectors, false>{}, first, kFull);
  }
  if (width - first > kFull - kLanes<Real>) {
    body(Channels<Real, kVectors, true>{}, first, int(width - first));
  } else if constexpr (kVectors > 1) {
    each_block<Real, kVectors - 1>(width, body, first);
  }
}

// Rows of sums, to which only this thread adds.
template <typename Real>
struct Sums {
  Real* data;
  Real* discarded;  // room for one block

  template <typename Block>
  DP_INLINE void add(int64_t offset, const Block& x, int count) const {
    (Block::load(data + offset, count) + x).store(data + offset, count);
  }

  template <typename Block>
  DP_INLINE void add_if(bool exists, int64_t offset, const Block& x, int count) const {
    Sums{Block::select(exists, data + offset, discarded), nullptr}.add(0, x, count);
  }
};

}  // namespace dp::simd::DP_ISA_NAME
