// Rows of sums to which many GPU threads add, as `Sums` in simd/channels.h is for one CPU thread.
//
// Atomic additions of floats depend on their order, which varies. Those of integers do not. So in
// deterministic mode a kernel runs twice. The first pass finds the largest term of each sum, and
// the second adds the terms as 64-bit integers, in a unit that suits that largest term.
#pragma once

#include "common/atomics.cuh"
#include "common/channels.cuh"

namespace dp::simd::gpu {

// Adds the first `count` of a group's channels to a row. All its threads must call this.
template <typename Real, int kUnits>
DP_INLINE void add_atomically(Real* row, Channels<Real, kUnits> x, int count) {
  constexpr int kWidth = kGroupSize * kRowUnit;
  DP_UNROLL
  for (int k = 0; k < kUnits; ++k) {
    int rank = group_rank();
    if constexpr (!kAddsVectors<Real>) {
      transpose_over_lanes(x.part[k], 2, group_mask());  // thread 2q + r gets channels 8i + 4r + q
      rank = rank % 2 * 4 + rank / 2;
    }
    add_coalesced(row + k * kWidth, rank, x.part[k], count - k * kWidth);
  }
}

template <typename Real>
struct Sums {
  enum Pass { kFloats, kExponents, kIntegers };
  static constexpr int kBias = 2048;  // which makes the exponent of any double positive

  Real* data;
  Pass pass = kFloats;
  int* exponents = nullptr;  // each term is below 2^(exponent - kBias)
  unsigned long long* integers = nullptr;
  int bits = 0;  // each term becomes an integer of at most 2^bits

  // All of a group's threads must call this.
  template <int kUnits>
  DP_INLINE void add(int64_t offset, const Channels<Real, kUnits>& x, int count) const {
    if (pass == kFloats) return add_atomically(data + offset, x, count);
    add_repeatably(offset, x, count);
  }

  // `exists` must be the same on all of a group's threads.
  template <int kUnits>
  DP_INLINE void add_if(bool exists, int64_t offset, const Channels<Real, kUnits>& x,
                        int count) const {
    if (exists) add(offset, x, count);
  }

  // For the two passes of deterministic mode.
  template <int kUnits>
  DP_INLINE void add_repeatably(int64_t offset, const Channels<Real, kUnits>& x, int count) const {
    DP_UNROLL
    for (int k = 0; k < kUnits; ++k) {
      if (x.first_of(k) >= count) continue;
      DP_UNROLL
      for (int c = 0; c < kRowUnit; ++c) add_term(offset + x.first_of(k) + c, x.part[k][c]);
    }
  }

  // Work item: converts sum i back from an integer.
  DP_HD void operator()(int64_t i) const {
    data[i] += Real(ldexp(double(int64_t(integers[i])), exponents[i] - kBias - bits));
  }

 private:
  DP_INLINE void add_term(int64_t at, Real term) const {
    if (term == 0) return;
    if (!(fabs(term) < Real(INFINITY))) {  // a sum of such terms is the same in any order
      atomicAdd(data + at, term);
    } else if (pass == kExponents) {
      atomicMax(exponents + at, ilogb(term) + 1 + kBias);
    } else {
      const long long integer = llrint(ldexp(term, bits + kBias - exponents[at]));
      atomicAdd(integers + at, static_cast<unsigned long long>(integer));
    }
  }
};

// Fills the dense tensor `totals` with what the kernel that launch(sums) starts adds to `sums`. It
// may add up to `terms` numbers to each.
template <typename Real, typename Launch>
void accumulate(const Cuda& cuda, Tensor totals, int64_t terms, bool deterministic,
                const Launch& launch) {
  torch::stable::zero_(totals);
  Sums<Real> sums{out<Real>(totals)};
  if (!deterministic) return launch(sums);

  const Tensor exponents = zeros(totals, {totals.numel()}, ScalarType::Int);
  const Tensor integers = zeros(totals, {totals.numel()}, ScalarType::Long);
  sums.exponents = out<int>(exponents), sums.integers = out<unsigned long long>(integers);
  for (sums.bits = 62; terms > 1; terms = ceil_div(terms, 2)) --sums.bits;
  sums.pass = Sums<Real>::kExponents, launch(sums);
  sums.pass = Sums<Real>::kIntegers, launch(sums);
  cuda.each(totals.numel(), 0, sums);
}

}  // namespace dp::simd::gpu
