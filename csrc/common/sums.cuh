// Rows of sums to which many GPU threads add, as `Sums` in simd/channels.h is for one CPU thread.
//
// Atomic additions of floats depend on their order, which varies. Those of integers do not. So in
// deterministic mode a kernel runs twice. The first pass finds the largest term of each sum, and
// the second adds the terms as 64-bit integers, in a unit that suits that largest term.
#pragma once

#include "common/atomics.cuh"
#include "common/channels.cuh"

namespace dp::simd::gpu {

// Adds a group's channels to the first `count` of 32 values. All its threads must call this.
template <typename Real>
DP_INLINE void add_atomically(Real* values, const Real (&own)[kRowUnit], int count) {
  Real terms[kRowUnit] = {own[0], own[1], own[2], own[3]};
  if (kAddsVectors<Real>) return add_coalesced(values, group_rank(), terms, count);
  // Thread 2q + r gets channel 8k + 4r + q as its term k.
  transpose_over_lanes(terms, 2, group_mask());
  add_coalesced(values, group_rank() % 2 * 4 + group_rank() / 2, terms, count);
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

  template <int kUnits>
  DP_INLINE void add(int64_t offset, const Channels<Real, kUnits>& x, int count) const {
    DP_UNROLL
    for (int k = 0; k < kUnits; ++k) {
      const int first = k * kGroupSize * kRowUnit;
      if (pass == kFloats) {
        if (first < count) add_atomically(data + offset + first, x.part[k], count - first);
      } else if (x.first_of(k) < count) {
        DP_UNROLL
        for (int c = 0; c < kRowUnit; ++c) add_repeatably(offset + x.first_of(k) + c, x.part[k][c]);
      }
    }
  }

  // Work item: converts sum i back from an integer.
  DP_HD void operator()(int64_t i) const {
    data[i] += Real(ldexp(double(int64_t(integers[i])), exponents[i] - kBias - bits));
  }

 private:
  DP_INLINE void add_repeatably(int64_t at, Real term) const {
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
