// A block of one row's channels, held by a group of eight GPU threads. simd/channels.h offers the
// same interface on the CPU. To a header that is written for both, CUDA is one more instruction
// set.
//
// A thread loads four channels at once, so rows must be `Padded` to multiples of kRowUnit.
#pragma once

#include "common/cuda.cuh"
#include "common/strided.h"

#define DP_ISA_NAME gpu
#define DP_INLINE DP_DEVICE

namespace dp::simd::gpu {

constexpr int kGroupSize = 8, kRowUnit = 4;
constexpr int kGroups = kSmallBlock / kGroupSize;  // in a thread block
constexpr int kShortBlock = 1, kLongBlock = 3;     // a thread's loads from one block of channels

DP_INLINE int group_rank() { return threadIdx.x % kGroupSize; }
DP_INLINE unsigned group_mask() { return 0xffu << (threadIdx.x % kWarp - group_rank()); }

// All of a group's threads must call this.
template <typename Real>
DP_INLINE Real group_sum(Real x) {
  DP_UNROLL
  for (int apart = kGroupSize / 2; apart > 0; apart /= 2)
    x += __shfl_xor_sync(group_mask(), x, apart);
  return x;
}

template <typename T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Unit {
  T values[kRowUnit];
};

template <typename Real, int kUnits>
struct Channels {
  Real part[kUnits][kRowUnit];

  // The first channel of this thread's part k.
  static DP_INLINE int first_of(int k) { return (k * kGroupSize + group_rank()) * kRowUnit; }

  template <typename Stored>
  static DP_INLINE Channels load(const Stored* row, int count) {
    return load_if(true, row, count);
  }

  template <typename Stored>
  static DP_INLINE Channels load_if(bool exists, const Stored* row, int count) {
    Channels x;
    DP_UNROLL
    for (int k = 0; k < kUnits; ++k) {
      Unit<Stored> unit = {};
      if (exists && first_of(k) < count) {
        unit = *reinterpret_cast<const Unit<Stored>*>(row + first_of(k));
      }
      DP_UNROLL
      for (int c = 0; c < kRowUnit; ++c) x.part[k][c] = Real(unit.values[c]);
    }
    return x;
  }

  static DP_INLINE void prefetch(const Real*, int64_t) {}  // other warps hide the wait

  template <typename Stored>
  DP_INLINE void store(Stored* row, int count) const {
    DP_UNROLL
    for (int k = 0; k < kUnits; ++k) {
      Unit<Stored> unit;
      DP_UNROLL
      for (int c = 0; c < kRowUnit; ++c) unit.values[c] = Stored(part[k][c]);
      if (first_of(k) < count) *reinterpret_cast<Unit<Stored>*>(row + first_of(k)) = unit;
    }
  }

  DP_INLINE Channels operator*(Real scale) const {
    Channels x = *this;
    each([&](int k, int c) { x.part[k][c] *= scale; });
    return x;
  }

  DP_INLINE Channels operator+(Channels x) const {
    each([&](int k, int c) { x.part[k][c] += part[k][c]; });
    return x;
  }

  DP_INLINE Real dot(const Channels& other) const { return group_sum(products(other)); }

  // Adds this thread's part of the dot product with each of four blocks to `totals`.
  DP_INLINE void add_dots(const Channels (&others)[4], Real* totals) const {
    DP_UNROLL
    for (int k = 0; k < 4; ++k) totals[k] += products(others[k]);
  }

  // This thread's part of the dot product.
  DP_INLINE Real products(const Channels& other) const {
    Real sum = 0;
    each([&](int k, int c) { sum += part[k][c] * other.part[k][c]; });
    return sum;
  }

 private:
  template <typename Visit>
  static DP_INLINE void each(const Visit& visit) {
    DP_UNROLL
    for (int i = 0; i < kUnits * kRowUnit; ++i) visit(i / kRowUnit, i % kRowUnit);
  }
};

template <typename Real, int kUnits, typename Body>
DP_INLINE void each_block(int64_t width, const Body& body) {
  constexpr int64_t kFull = kUnits * kGroupSize * kRowUnit;
  for (int64_t first = 0; first < width; first += kFull) {
    body(Channels<Real, kUnits>{}, first, int(lesser(width - first, kFull)));
  }
}

// Without the second bound, the compiler spills registers in order to fit more blocks.
template <typename Item>
__global__ void __launch_bounds__(kSmallBlock, 4) group_kernel(int64_t count, Item item) {
  const int64_t first = int64_t(blockIdx.x) * kGroups + threadIdx.x / kGroupSize;
  for (int64_t i = first; i < count; i += int64_t(gridDim.x) * kGroups) item(i);
}

// Calls item(i) for every i below `count`, on all the threads of one group.
template <typename Item>
void each_group(const Cuda& cuda, int64_t count, const Item& item) {
  cuda.launch<kSmallBlock>(group_kernel<Item>, ceil_div(count, kGroups), count, item);
}

}  // namespace dp::simd::gpu
