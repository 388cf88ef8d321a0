// Checks the arguments of bev_pool and allocates its results. dp_kernels/pool.py has the
// signatures.
#pragma once

#include "pool/cells.h"

namespace dp::pool {

inline const Sizes kImageOrder = {0, 1, 3, 4, 2};  // of [B, N, C, H, W], with channels last
inline const Sizes kVoxelOrder = {0, 2, 3, 4, 1};  // of [B, C, Z, Y, X]
inline const Sizes kRowMajor = {0, 1, 2, 3, 4};

// A tensor [B, N, planes, H, W] with any strides.
struct Images {
  void* data;
  int64_t per_sample, per_camera, per_plane, per_row, per_column;

  static Images of(const Tensor& t) {
    const auto strides = t.strides();
    return {t.data_ptr(), strides[0], strides[1], strides[2], strides[3], strides[4]};
  }

  template <typename T>
  DP_HD T* column(int64_t b, int64_t camera, int64_t u) const {
    return static_cast<T*>(data) + b * per_sample + camera * per_camera + u * per_column;
  }
};

struct Problem {
  ScalarType dtype;
  int64_t batch, cameras, channels, depths, height, width;
  int cell_count;
  Images features, depth, cells;  // the cells are contiguous

  // This may replace `cells` with a copy.
  static Problem of(const Tensor& features, const Tensor& depth, Tensor& cells,
                    const Sizes& shape) {
    STD_TORCH_CHECK(features.dim() == 5 && depth.dim() == 5, "expected [B, N, C, H, W]");
    const Sizes n = sizes_of(features), points = {n[0], n[1], depth.size(2), n[3], n[4]};
    STD_TORCH_CHECK(std::max({points[2], n[3], n[4]}) <= 1 << 30, "an axis is longer than 2^30");
    STD_TORCH_CHECK(n[2] <= 1 << 28, "there are more than 2^28 channels");
    expect_strided(depth, "depth", points, features.scalar_type(), features);
    expect_strided(cells, "cells", points, ScalarType::Int, features);
    cells = contiguous_tensor(cells);
    return {features.scalar_type(),
            n[0],
            n[1],
            n[2],
            points[2],
            n[3],
            n[4],
            pool::cell_count(shape),
            Images::of(features),
            Images::of(depth),
            Images::of(cells)};
  }
};

// `Kernels` has the device's kRowUnit, and its two passes. Those fill dense channels-last rows,
// which are the float32 or float64 sums in the forward pass.
template <typename Kernels>
Tensor bev_pool(Tensor features, Tensor depth, Tensor cells, Sizes shape, bool deterministic) {
  const Problem p = Problem::of(features, depth, cells, shape);
  const Sizes sizes = {p.batch, p.channels, shape[2], shape[1], shape[0]};
  Tensor voxels = allocate(&features, sizes, kVoxelOrder, p.dtype);
  if (!features.numel() || !depth.numel()) return torch::stable::zero_(voxels);
  Padded sums(voxels, kVoxelOrder, Kernels::kRowUnit, widened(p.dtype));
  Kernels::forward(p, features, sums.rows, deterministic);
  sums.write_back();
  return voxels;
}

template <typename Kernels>
std::tuple<Tensor, Tensor> bev_pool_backward(Tensor grad, Tensor features, Tensor depth,
                                             Tensor cells) {
  STD_TORCH_CHECK(grad.dim() == 5, "expected a gradient [B, C, Z, Y, X]");
  const Sizes shape = {grad.size(4), grad.size(3), grad.size(2)};
  const Problem p = Problem::of(features, depth, cells, shape);
  expect_strided(grad, "grad", {p.batch, p.channels, shape[2], shape[1], shape[0]}, p.dtype, depth);
  Tensor grad_features = allocate(&depth, sizes_of(features), kImageOrder, p.dtype);
  Tensor grad_depth = allocate(&depth, sizes_of(depth), kRowMajor, p.dtype);
  if (!features.numel() || !depth.numel()) {
    return {torch::stable::zero_(grad_features), torch::stable::zero_(grad_depth)};
  }
  Padded rows(grad_features, kImageOrder, Kernels::kRowUnit, p.dtype);
  Kernels::backward(p, features, Padded::input(grad, kVoxelOrder, Kernels::kRowUnit), rows.rows,
                    grad_depth);
  rows.write_back();
  return {grad_features, grad_depth};
}

}  // namespace dp::pool
