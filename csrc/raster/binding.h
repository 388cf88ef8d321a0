// Checks the arguments of the pillar rasteriser, allocates its results and launches its work items.
#pragma once

#include "common/tensor.h"
#include "raster/raster.h"

namespace dp::raster {

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> rasterize_pillars(Tensor boxes, Tensor table, Tensor projection,
                                                     int64_t height, int64_t width) {
  const int64_t B = boxes.size(0), N = boxes.size(1), C = table.size(2), pixels = height * width;
  expect(boxes, "boxes", {B, N, 7}, ScalarType::Double, boxes);
  expect(table, "table", {B, N + 1, C}, table.scalar_type(), boxes);
  expect(projection, "projection", {B, 3, 4}, ScalarType::Double, boxes);

  const Backend backend(boxes);
  const Tensor unpacked_boxes = unpack<Box<double>, double>(backend, boxes, 7);
  const Tensor cameras = unpack<Pinhole<double>, double>(backend, projection, 12);
  Tensor image = empty(table, {B, height, width, C}, table.scalar_type());
  Tensor depth = empty(table, {B, height, width}, table.scalar_type());
  Tensor index = empty(table, {B, height, width}, ScalarType::Long);
  dispatch_real(table, [&](auto real) {
    using T = decltype(real);
    backend.each(B * pixels, 1024,
                 NearestBox<T>{in<Box<double>>(unpacked_boxes), in<Pinhole<double>>(cameras), N,
                               height, width, out<int64_t>(index), out<T>(depth)});
    backend.each_row(
        B * pixels, 1024,
        CopyFeatures<T>{in<T>(table), in<int64_t>(index), N + 1, pixels, C, out<T>(image)});
  });
  return {image, depth, index};
}

template <typename Backend>
Tensor rasterize_pillars_backward(Tensor grad, Tensor index, int64_t rows) {
  const int64_t B = grad.size(0), H = grad.size(1), W = grad.size(2), C = grad.size(3);
  expect(grad, "grad", {B, H, W, C}, grad.scalar_type(), grad);
  expect(index, "index", {B, H, W}, ScalarType::Long, grad);
  STD_TORCH_CHECK(rows > 0, "rows must be at least 1, for the background");

  // Each run of pixels sums into its own copy of the table. Runs get longer as the table grows, so
  // that the copies stay a fraction of the image's size.
  const int64_t run = greater<int64_t>(128, 4 * rows), runs = ceil_div(H * W, run);
  const Backend backend(grad);
  Tensor tables = zeros(grad, {B, runs, rows, C}, grad.scalar_type());
  dispatch_real(grad, [&](auto real) {
    using T = decltype(real);
    backend.each_row(B * runs, 8,
                     SumGradients<T>{in<T>(grad), in<int64_t>(index), rows, H * W, C, run, runs,
                                     out<T>(tables)});
  });
  const Sizes over_runs{1};
  return torch::stable::sum(tables, torch::headeronly::IntHeaderOnlyArrayRef(over_runs));
}

}  // namespace dp::raster
