// Finds the grid cell of each pixel at each depth, in float64.
#pragma once

#include "common/strided.h"

namespace dp::pool {

struct FindCells {
  const double *projection, *depths;  // [images, 3, 4] and [depth_count]
  int64_t depth_count;
  int height, width;
  Vec3<double> lower, step;
  Vec3<int> shape;
  int* cells;

  // Work item: one image at one depth.
  //
  // The camera is inverted by Cramer's rule, and a single division comes last. So a point that lies
  // exactly on a cell's face is not moved off it by a rounded reciprocal.
  DP_HD void operator()(int64_t plane, int lane, int lanes) const {
    const double *p = projection + plane / depth_count * 12, w = depths[plane % depth_count];
    const Vec3<double> row_u{p[0], p[1], p[2]}, row_v{p[4], p[5], p[6]}, row_w{p[8], p[9], p[10]};
    const auto a = row_v.cross(row_w), b = row_w.cross(row_u), c = row_u.cross(row_v);
    const double determinant = row_u.dot(a);
    const auto origin = c * (w - p[11]) - a * p[3] - b * p[7] - lower * determinant;
    const auto per_u = a * w, per_v = b * w, unit = step * determinant;
    const Vec3<int> n = shape;
    const int columns = width;
    for (int v = 0; v < height; ++v) {
      const auto start = origin + per_v * v;
      int* const row = cells + (plane * height + v) * columns;
      DP_VECTORISE
      for (int u = lane; u < columns; u += lanes) {
        const auto at = start + per_u * u;
        const double x = at.x / unit.x, y = at.y / unit.y, z = at.z / unit.z;
        const bool is_inside = (x >= 0) & (x < n.x) & (y >= 0) & (y < n.y) & (z >= 0) & (z < n.z);
        row[u] = int(is_inside ? (floor(z) * n.y + floor(y)) * n.x + floor(x) : -1);
      }
    }
  }
};

// Returns the number of cells in a grid of this (X, Y, Z).
inline int cell_count(const Sizes& shape) {
  STD_TORCH_CHECK(shape.size() == 3 && std::min({shape[0], shape[1], shape[2]}) > 0 &&
                      double(shape[0]) * shape[1] * shape[2] <= INT32_MAX,
                  "the grid must have three sizes, and from 1 to 2^31 - 1 cells");
  return shape[0] * shape[1] * shape[2];
}

// `metric` lists the grid's lower corner and a cell's size.
template <typename Backend>
Tensor frustum_cells(Tensor projection, Tensor depths, int64_t height, int64_t width,
                     std::vector<double> metric, Sizes shape) {
  const int64_t B = projection.size(0), N = projection.size(1), D = depths.numel();
  expect(projection, "projection", {B, N, 3, 4}, ScalarType::Double, projection);
  expect(depths, "depths", {D}, ScalarType::Double, projection);
  STD_TORCH_CHECK(cell_count(shape) && metric.size() == 6 && greater(height, width) <= 1 << 30,
                  "frustum_cells needs six metric values, and sizes of at most 2^30");
  Tensor cells = empty(projection, {B, N, D, height, width}, ScalarType::Int);
  const FindCells item{in<double>(projection),
                       in<double>(depths),
                       D,
                       int(height),
                       int(width),
                       {metric[0], metric[1], metric[2]},
                       {metric[3], metric[4], metric[5]},
                       {int(shape[0]), int(shape[1]), int(shape[2])},
                       out<int>(cells)};
  if (cells.numel()) Backend(cells).each_row(B * N * D, ceil_div(1 << 14, height * width), item);
  return cells;
}

}  // namespace dp::pool
