// Pools one column of an image into voxels, and finds its gradients, on the CPU and the GPU.
//
// Down a column at one depth, neighbouring points mostly share a cell. So each run of equal cells
// is summed in registers and added to its voxel once, and nothing is sorted.
//
// This header is compiled once for each instruction set, and for CUDA: see simd/for_each_isa.h and
// common/channels.cuh.

namespace dp::pool::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;

// The values of one image column, for each depth d and each row v.
template <typename T>
struct Points {
  T* data;
  int64_t per_depth, per_row;

  DP_INLINE T& operator()(int d, int v) const { return data[d * per_depth + v * per_row]; }
};

template <typename Stored>
struct Column {
  const Stored* features;  // the channels of row v start at v * per_row
  int64_t per_row, channels;
  Points<const Stored> depth;
  Points<const int> cells;
  int depths, height;
};

// Adds the points at depth d to their voxels, if their cells lie from `first_cell` up to
// `end_cell`. The sample's first voxel is at `origin`.
template <typename Stored, typename Real = Widened<Stored>>
DP_INLINE void scatter(const Column<Stored> column, int d, int first_cell, int end_cell,
                       const Sums<Real> voxels, int64_t origin) {
  each_block<Real, kLongBlock>(column.channels, [=](auto zeros, int64_t first, int count) {
    for (int v = 0; v < column.height;) {
      const int cell = column.cells(d, v);
      if (cell < first_cell || cell >= end_cell) {
        ++v;
        continue;
      }
      // A little further along the same ray, a run is likely to start in the same row.
      const int ahead = column.cells(lesser(d + 2, column.depths - 1), v);
      zeros.prefetch(voxels.data, origin + ahead * column.channels + first);
      auto sum = zeros;
      do {
        const Stored* pixel = column.features + v * column.per_row + first;
        sum = sum + zeros.load(pixel, count) * Real(column.depth(d, v));
      } while (++v < column.height && column.cells(d, v) == cell);
      voxels.add(origin + cell * column.channels + first, sum, count);
    }
  });
}

// Writes the gradients of the pixel in row v: those of its features, and of its weight at each
// depth. `grad` holds the voxels' gradient.
template <typename Stored, typename Grad, typename Real = Widened<Stored>>
DP_INLINE void gather(const Column<Stored> column, int v, const Grad* grad, int cell_count,
                      Grad* grad_features, const Points<Real> grad_depth) {
  each_block<Real, kLongBlock>(column.channels, [=](auto zeros, int64_t first, int count) {
    const auto features = zeros.load(column.features + v * column.per_row + first, count);
    auto sum = zeros;
    for (int d = 0; d < column.depths; ++d) {
      const int cell = column.cells(d, v);
      Real dot = 0;
      if (unsigned(cell) < unsigned(cell_count)) {
        const auto voxel = zeros.load(grad + cell * column.channels + first, count);
        sum = sum + voxel * Real(column.depth(d, v));
        dot = voxel.dot(features);
      }
      if (group_rank() == 0) grad_depth(d, v) = first ? grad_depth(d, v) + dot : dot;
    }
    sum.store(grad_features + first, count);
  });
}

}  // namespace dp::pool::DP_ISA_NAME
