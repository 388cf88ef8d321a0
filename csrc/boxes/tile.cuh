// Device functions for a tile of box pairs. A thread block compares 64 boxes (the rows) with 256
// others (the columns), and each thread owns one column.
#pragma once

#include <type_traits>

#include "boxes/precision.h"
#include "common/cuda.cuh"

namespace dp::boxes {

constexpr int kRows = 64;

// A box in shared memory. It takes 48 bytes, so the 16-byte loads of neighbouring threads fall in
// different banks.
template <typename T>
struct alignas(16) TileBox {
  RotatedBox<T> box;
  bool compact;  // see is_compact

  static __device__ TileBox of(const RotatedBox<T>& box) {
    if constexpr (std::is_same_v<T, float>) {
      return {box, is_compact(box)};
    } else {
      return {box, true};
    }
  }

  static __device__ TileBox empty() { return {RotatedBox<T>::empty(), true}; }
};

// Sets `value` to the IoU computed in T, and returns whether its error is within kFloatError.
template <typename T>
__device__ bool estimate_iou(const TileBox<T>& a, const TileBox<T>& b, T& value) {
  if constexpr (std::is_same_v<T, float>) {
    if (a.compact && b.compact) {
      value = plain_iou(a.box, b.box);
      return true;
    }
    value = iou(a.box, b.box);
    return FloatPrecision(a.box, b.box).iou_is_precise();
  } else {
    value = iou(a.box, b.box);
    return true;
  }
}

// The same for the volume of the intersection.
template <typename T>
__device__ bool estimate_volume(const RotatedBox<T>& a, const RotatedBox<T>& b, T& value) {
  value = overlap<false>(a, b);
  if constexpr (std::is_same_v<T, float>) {
    return FloatPrecision(a, b).intersection_is_precise();
  } else {
    return true;
  }
}

// The `overlap` of two float32 boxes, computed in float64. It is not inlined, so that its registers
// do not limit the float32 path. The sines need the most registers, so they are computed before
// anything else is loaded.
template <bool kIsRatio>
__device__ __noinline__ float overlap_in_float64(const float* a, const float* b, bool in_3d) {
  const auto first = Heading<double>::of(a[6]), second = Heading<double>::of(b[6]);
  return float(overlap<kIsRatio>(RotatedBox64::load(a, in_3d, [&](double) { return first; }),
                                 RotatedBox64::load(b, in_3d, [&](double) { return second; })));
}

// Returns a mask whose bit i is test(i), for each of a tile's rows.
template <typename Test>
__device__ uint64_t row_bits(const Test& test) {
  constexpr int kStep = 16;  // unrolling all rows makes the compiler spill registers
  uint64_t bits = 0;
#pragma unroll 1
  for (int first = kRows - kStep; first >= 0; first -= kStep) {
    unsigned part = 0;
    DP_UNROLL
    for (int i = 0; i < kStep; ++i) {
      if (test(first + i)) part |= 1u << i;
    }
    bits = bits << kStep | part;
  }
  return bits;
}

// Calls visit(row, column) for each set bit of `rows`, which each thread gives for its own column.
// Every thread of the warp must call this.
//
// Most pairs are far apart. If each thread computed its few remaining pairs itself, only a lane or
// two would be busy. So the warp pushes the pairs on a shared stack and computes 32 at a time.
template <typename Visit>
__device__ void visit_pairs(uint64_t rows, const Visit& visit) {
  __shared__ uint16_t stacks[kBlock / kWarp][2 * kWarp];
  uint16_t* stack = stacks[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  for (int waiting = 0;;) {
    while (waiting < kWarp) {
      const unsigned offering = __ballot_sync(kAllLanes, rows != 0);
      if (offering == 0) break;
      const int place = waiting + __popc(offering & lanes_below(lane));
      if (rows) stack[place] = (__ffsll(rows) - 1) * kBlock + threadIdx.x;
      rows &= rows - 1;
      waiting += __popc(offering);
    }
    if (waiting == 0) return;
    __syncwarp();
    const int taken = lesser(waiting, kWarp);
    waiting -= taken;
    if (lane < taken) {
      const unsigned pair = stack[waiting + lane];
      visit(pair / kBlock, pair % kBlock);
    }
    __syncwarp();
  }
}

// As visit_pairs, but returns the bits of the pairs for which `attempt` returned false.
//
// Most GPUs run float64 at 1/64 of float32's rate, and a warp takes as long for one lane as for 32.
// So the pairs that need float64 are left for a second visit, which gathers them.
template <typename Attempt>
__device__ uint64_t attempt_pairs(uint64_t rows, const Attempt& attempt) {
  __shared__ unsigned failed[kRows / kWarp][kBlock];
  failed[0][threadIdx.x] = failed[1][threadIdx.x] = 0;
  visit_pairs(rows, [&](int row, int column) {
    if (!attempt(row, column)) atomicOr(&failed[row / kWarp][column], 1u << row % kWarp);
  });
  return uint64_t(failed[1][threadIdx.x]) << 32 | failed[0][threadIdx.x];
}

}  // namespace dp::boxes
