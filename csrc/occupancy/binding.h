// Checks the arguments of cast_rays and allocates its results. The template parameter `Kernel` is
// the class that holds the CPU's or the GPU's kernel.
#pragma once

#include "common/strided.h"

namespace dp::occupancy {

constexpr int kSteps = 8;  // that a ray takes before it reads their voxels

struct Grid {
  Vec3<double> lower, cell;
  Vec3<int> shape;
};

// Vectors [batch, fans, count, 3] with any strides, so that rays can share an origin or direction.
template <typename T>
struct Vectors {
  const T* data;
  int64_t per_sample, per_fan, per_ray, per_axis;

  static Vectors of(const Tensor& t) {
    return {in<T>(t), t.stride(0), t.stride(1), t.stride(2), t.stride(3)};
  }

  DP_HD Vec3<double> at(int64_t sample, int64_t fan, int64_t ray) const {
    const T* const vector = data + sample * per_sample + fan * per_fan + ray * per_ray;
    return {vector[0], vector[per_axis], vector[2 * per_axis]};
  }
};

// The inputs and outputs of one call.
template <typename T>
struct Problem {
  Grid grid;
  const uint8_t* occupied;  // [batch, Z, Y, X]
  Vectors<T> origins, directions;
  int64_t batch, fans, count;
  T* distances;     // [batch, fans, count]
  int64_t* voxels;  // [batch, fans, count, 3]

  DP_HD const uint8_t* occupied_in(int64_t sample) const {
    return occupied + sample * grid.shape.x * grid.shape.y * grid.shape.z;
  }

  DP_HD void write(int64_t i, double distance, Vec3<double> voxel) const {
    distances[i] = T(distance);
    voxels[3 * i] = voxel.x;
    voxels[3 * i + 1] = voxel.y;
    voxels[3 * i + 2] = voxel.z;
  }
};

// `metric` lists the grid's lower corner and a cell's size.
template <typename Kernel>
std::tuple<Tensor, Tensor> cast_rays(Tensor occupied, Tensor origins, Tensor directions,
                                     std::vector<double> metric) {
  STD_TORCH_CHECK(occupied.dim() == 4 && origins.dim() == 4 && metric.size() == 6,
                  "cast_rays needs tensors of four axes, and six metric values");
  const Sizes sizes = sizes_of(occupied);
  const double voxel_count = double(sizes[1]) * sizes[2] * sizes[3];
  STD_TORCH_CHECK(voxel_count > 0 && voxel_count <= INT32_MAX,
                  "the grid must have from 1 to 2^31 - 1 voxels");
  const int64_t B = sizes[0], F = origins.size(1), M = origins.size(2);
  expect(occupied, "occupied", sizes, ScalarType::Bool, occupied);
  expect_strided(origins, "origins", {B, F, M, 3}, origins.scalar_type(), occupied);
  expect_strided(directions, "directions", {B, F, M, 3}, origins.scalar_type(), occupied);

  Tensor distances = empty(occupied, {B, F, M}, origins.scalar_type());
  Tensor voxels = empty(occupied, {B, F, M, 3}, ScalarType::Long);
  const Grid grid{{metric[0], metric[1], metric[2]},
                  {metric[3], metric[4], metric[5]},
                  {int(sizes[3]), int(sizes[2]), int(sizes[1])}};
  dispatch_real(origins, [&](auto real) {
    using T = decltype(real);
    const Problem<T> problem{
        grid, in<uint8_t>(occupied), Vectors<T>::of(origins), Vectors<T>::of(directions), B, F,
        M,    out<T>(distances),     out<int64_t>(voxels)};
    if (distances.numel()) Kernel::cast(problem, voxels);
  });
  return {distances, voxels};
}

}  // namespace dp::occupancy
