// The GPU's layout: a block compares 64 rows with 256 columns, a column to a thread.
#pragma once

#include <type_traits>

#include "boxes/precision.h"
#include "common/cuda.cuh"

namespace dp::boxes {

constexpr int kRows = 64;

// A box in shared memory. At 48 bytes, neighbours' 16-byte loads fall in different banks.
template <typename T>
struct alignas(16) Entry {
  Solid<T> box;
  bool compact;  // see is_compact

  static __device__ Entry of(const Solid<T>& box) {
    if constexpr (std::is_same_v<T, float>) {
      return {box, is_compact(box)};
    } else {
      return {box, true};
    }
  }

  static __device__ Entry empty() { return {Solid<T>::empty(), true}; }
};

// Sets `value` to the IoU as T gives it, and returns whether that is within kFloatError.
template <typename T>
__device__ bool estimate_iou(const Entry<T>& a, const Entry<T>& b, T& value) {
  if constexpr (std::is_same_v<T, float>) {
    if (a.compact && b.compact) {
      value = plain_iou(a.box, b.box);
      return true;
    }
    value = iou(a.box, b.box);
    return FloatPrecision(a.box, b.box).suits_iou();
  } else {
    value = iou(a.box, b.box);
    return true;
  }
}

// Out of line, so that its registers do not limit the common path. The sines need the most
// registers, so both boxes' are taken before anything else is loaded.
__device__ __noinline__ inline float exact_iou(const float* a, const float* b, bool in_3d) {
  const auto first = Heading<double>::of(a[6]), second = Heading<double>::of(b[6]);
  return float(iou(Exact::load(a, in_3d, [&](double) { return first; }),
                   Exact::load(b, in_3d, [&](double) { return second; })));
}

// Bit i is test(i), for each of a tile's rows.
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

// Calls visit(row, column) for each bit of `rows`, which this thread gives for its own column.
//
// Most pairs are far apart, and a warp that computed the few others in place would run with a lane
// or two busy. So each warp stacks them up and takes 32 at a time. Every thread must call this.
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
