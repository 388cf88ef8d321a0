// Atomic additions by eight lanes to 32 consecutive values, which visit each 32-byte sector once.
#pragma once

#include "common/cuda.cuh"

namespace dp {

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
#define DP_HAS_VECTOR_ATOMICS 1
#else
#define DP_HAS_VECTOR_ATOMICS 0
#endif

template <typename Real>
constexpr bool kAddsVectors = DP_HAS_VECTOR_ATOMICS && sizeof(Real) == 4;

// The value to which lane `rank` of the eight adds its term k. From compute capability 9.0, one
// instruction adds four neighbouring floats. Before that, neighbouring lanes must have neighbouring
// values, or each of four instructions would visit every sector.
template <typename Real = float>
DP_DEVICE int coalesced_place(int rank, int k) {
  return kAddsVectors<Real> ? 4 * rank + k : rank + 8 * k;
}

// Adds the terms whose places are below `count`, which must be a multiple of four.
template <typename Real>
DP_DEVICE void add_coalesced(Real* values, int rank, const Real (&terms)[4],
                             int count = INT32_MAX) {
  DP_UNROLL
  for (int k = 0; k < 4; ++k) {
    const int place = coalesced_place<Real>(rank, k);
    if (place < count) atomicAdd(values + place, terms[k]);
  }
}

#if DP_HAS_VECTOR_ATOMICS
template <>
DP_DEVICE void add_coalesced(float* values, int rank, const float (&terms)[4], int count) {
  if (4 * rank >= count) return;
  atomicAdd(reinterpret_cast<float4*>(values) + rank, {terms[0], terms[1], terms[2], terms[3]});
}
#endif

}  // namespace dp
