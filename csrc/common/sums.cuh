// Rows of sums to which many GPU threads add, as `Sums` in simd/channels.h is for one CPU thread.
//
// Atomic additions of floats depend on their order, which varies. Those of integers do not. So in
// deterministic mode a kernel runs twice. The first pass finds the largest term of each sum, and
// the second adds the terms as 64-bit integers, in a unit that suits that largest term.
#pragma once

#include "common/channels.cuh"

namespace dp::simd::gpu {

template <typename Real>
DP_INLINE void add_atomically(Real* to, const Real (&terms)[kRowUnit]) {
  DP_UNROLL
  for (int c = 0; c < kRowUnit; ++c) atomicAdd(to + c, terms[c]);
}

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
template <>
DP_INLINE void add_atomically(float* to, const float (&terms)[kRowUnit]) {
  atomicAdd(reinterpret_cast<float4*>(to), float4{terms[0], terms[1], terms[2], terms[3]});
}
#endif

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
      if (x.first_of(k) < count) add_unit(offset + x.first_of(k), x.part[k]);
    }
  }

  // Work item: converts sum i back from an integer.
  DP_HD void operator()(int64_t i) const {
    data[i] += Real(ldexp(double(int64_t(integers[i])), exponents[i] - kBias - bits));
  }

 private:
  DP_INLINE void add_unit(int64_t at, const Real (&terms)[kRowUnit]) const {
    if (pass != kFloats) {
      DP_UNROLL
      for (int c = 0; c < kRowUnit; ++c) add_repeatably(at + c, terms[c]);
      return;
    }
    add_atomically(data + at, terms);
  }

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
