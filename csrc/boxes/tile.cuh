// The GPU's layout: a block compares 64 rows with 256 columns, a column to a thread.
#pragma once

#include <type_traits>

#include "boxes/iou.h"
#include "common/cuda.cuh"

namespace dp::boxes {

constexpr int kRows = 64;

// A box in shared memory. At 48 bytes, neighbours' 16-byte loads fall in different banks.
template <typename T>
struct alignas(16) Entry {
  Solid<T> box;
  bool suits;       // whether T is precise enough for this box
  const T* record;  // where to read it again if not

  static __device__ Entry of(const Solid<T>& box, const T* record) {
    if constexpr (std::is_same_v<T, float>) {
      return {box, suits_float(box), record};
    } else {
      return {box, true, record};
    }
  }

  static __device__ Entry empty() { return {Solid<T>::empty(), true, nullptr}; }
};

// Out of line, so that its registers do not limit the common path.
template <typename T>
__device__ __noinline__ T exact_iou(const T* a, const T* b, bool in_3d) {
  return T(iou(Solid<double>::load(a, in_3d), Solid<double>::load(b, in_3d)));
}

// Bit i is test(i), for each of a tile's rows.
template <typename Test>
__device__ uint64_t row_bits(const Test& test) {
  unsigned halves[2] = {};
  DP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (test(row)) halves[row / 32] |= 1u << row % 32;
  }
  return uint64_t(halves[1]) << 32 | halves[0];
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

}  // namespace dp::boxes
