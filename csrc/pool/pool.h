// One column of an image, and bev_pool's gradients for its pixels, on the CPU and the GPU.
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
