// A second forward pass of bev_pool for the GPU, which reads less than that of pool/pool.h. It too
// sums each run of equal cells down an image column in registers, and adds it to its voxel once.
//
// A warp takes one column at 16 depths, and each group of its threads uses a pixel's features for
// four of them. A column's points lie far apart in memory. So a thread block takes neighbouring
// columns, and passes their points through shared memory.
#pragma once

#include "common/sums.cuh"
#include "pool/binding.h"

namespace dp::pool::gpu {

using namespace simd::gpu;

constexpr int kColumns = 4;
constexpr int kThreads = kColumns * kWarp;
constexpr int kGroupDepths = 4;
constexpr int kDepths = kWarp / kGroupSize * kGroupDepths;
constexpr int kRows = 16;  // in shared memory at a time
constexpr int kNoCell = -1;

// One value for each of a group's depths.
template <typename T>
struct alignas(16) AtDepths {
  T of[kGroupDepths];
};

// The columns and depths of one thread block.
struct Block {
  int64_t b, camera;
  int first_column, first_depth;

  static int64_t count(const Problem& p) {
    return p.batch * p.cameras * ceil_div(p.width, kColumns) * ceil_div(p.depths, kDepths);
  }

  DP_INLINE Block(const Problem& p, int64_t index) {
    const int64_t across = ceil_div(p.width, kColumns);
    const int64_t parts = ceil_div(p.depths, kDepths);
    const int64_t image = index / parts / across;
    b = image / p.cameras;
    camera = image - b * p.cameras;
    first_column = (index / parts - image * across) * kColumns;
    first_depth = index % parts * kDepths;
  }
};

// Some rows of a block's points. The spare entry puts neighbouring columns on different banks.
template <typename Stored, typename Real = Widened<Stored>>
struct Slab {
  static constexpr int kPerRow = kDepths / kGroupDepths;

  AtDepths<int> cells[kColumns][kRows * kPerRow + 1];
  AtDepths<Real> weights[kColumns][kRows * kPerRow + 1];

  // A point that does not exist, or is outside the grid, gets kNoCell.
  DP_INLINE void fill(const Problem& p, const Block& block, int top) {
    constexpr int kRowsAtOnce = kWarp / kDepths;
    const int column = threadIdx.x % kColumns;
    const int depth = threadIdx.x / kColumns % kDepths;
    const int first_row = threadIdx.x / kColumns / kDepths;
    const auto start = [&](const Images& x, auto value) {
      return x.column<const decltype(value)>(block.b, block.camera, block.first_column + column) +
             (block.first_depth + depth) * x.per_plane + (top + first_row) * x.per_row;
    };
    const int* cell = start(p.cells, int{});
    const Stored* weight = start(p.depth, Stored{});
    const bool exists =
        block.first_column + column < p.width && block.first_depth + depth < p.depths;
    const int rows = exists ? p.height - top - first_row : 0;
    DP_UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const int own = row < rows ? *cell : kNoCell;
      const int entry = (first_row + row) * kPerRow + depth / kGroupDepths;
      cells[column][entry].of[depth % kGroupDepths] = unsigned(own) < p.cell_count ? own : kNoCell;
      weights[column][entry].of[depth % kGroupDepths] = row < rows ? *weight : Stored(0);
      cell += kRowsAtOnce * p.cells.per_row;
      weight += kRowsAtOnce * p.depth.per_row;
    }
  }

  // The entry of this thread's group.
  static DP_INLINE int entry(int row) { return row * kPerRow + threadIdx.x % kWarp / kGroupSize; }
};

// It takes kUnits times 32 channels at a time.
template <typename Stored, int kUnits, typename Real = Widened<Stored>>
__global__ void __launch_bounds__(kThreads, 3)
    slabs_kernel(Problem p, int64_t blocks, Real* voxels) {
  __shared__ Slab<Stored> slab;
  const int column = threadIdx.x / kWarp;
  for (int64_t index = blockIdx.x; index < blocks; index += gridDim.x) {
    const Block block(p, index);
    each_block<Real, kUnits>(p.channels, [&](auto zeros, int64_t first, int count) {
      Real* const first_voxel = voxels + (block.b * p.cell_count * p.channels + first);
      decltype(zeros) sums[kGroupDepths] = {};
      AtDepths<int> runs = {{kNoCell, kNoCell, kNoCell, kNoCell}};
      const auto start_run = [&](int k, int cell) {
        if (runs.of[k] != kNoCell) {
          Real* voxel = advanced(first_voxel, runs.of[k], p.channels * sizeof(Real));
          add_atomically(voxel, sums[k], count);
        }
        runs.of[k] = cell;
        sums[k] = zeros;
      };
      const Stored* pixel =
          p.features.column<const Stored>(block.b, block.camera, block.first_column + column) +
          first;
      for (int top = 0; top < p.height; top += kRows) {
        __syncthreads();
        slab.fill(p, block, top);
        __syncthreads();
        DP_KEEP_LOOP
        for (int row = 0; row < kRows; ++row, pixel += p.features.per_row) {
          const AtDepths<int> cells = slab.cells[column][slab.entry(row)];
          if ((cells.of[0] & cells.of[1] & cells.of[2] & cells.of[3]) == kNoCell) continue;
          const auto features = zeros.load(pixel, count);
          DP_UNROLL
          for (int k = 0; k < kGroupDepths; ++k) {
            if (cells.of[k] != runs.of[k]) start_run(k, cells.of[k]);
          }
          const AtDepths<Real> weights = slab.weights[column][slab.entry(row)];
          DP_UNROLL
          for (int k = 0; k < kGroupDepths; ++k) sums[k] = sums[k] + features * weights.of[k];
        }
      }
      DP_UNROLL
      for (int k = 0; k < kGroupDepths; ++k) start_run(k, kNoCell);
    });
  }
}

}  // namespace dp::pool::gpu
