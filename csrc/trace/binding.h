#pragma once

#include "common/tensor.h"
#include "trace/trace.h"

namespace dp::trace {

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> trace_scenes(Tensor shapes, Tensor lamps, Tensor projection,
                                                Tensor seeds, std::vector<double> ground,
                                                int64_t height, int64_t width, int64_t samples,
                                                int64_t bounces) {
  const int64_t B = shapes.size(0), N = shapes.size(1), L = lamps.size(1);
  expect(shapes, "shapes", {B, N, Shape::kWidth}, ScalarType::Float, shapes);
  expect(lamps, "lamps", {B, L, Lamp::kWidth}, ScalarType::Float, shapes);
  expect(projection, "projection", {B, 3, 4}, ScalarType::Double, shapes);
  expect(seeds, "seeds", {B}, ScalarType::Long, shapes);
  STD_TORCH_CHECK(ground.size() == 4, "ground must hold albedo, direction, start and radius");

  const Backend backend(shapes);
  const Tensor solids = unpack<Shape, float>(backend, shapes, Shape::kWidth);
  const Tensor lights = unpack<Lamp, float>(backend, lamps, Lamp::kWidth);
  const Tensor cameras = unpack<Pinhole<float>, double>(backend, projection, 12);
  Tensor image = empty(shapes, {B, height, width, 3}, ScalarType::Float);
  Tensor depth = empty(shapes, {B, height, width}, ScalarType::Float);
  Tensor index = empty(shapes, {B, height, width}, ScalarType::Long);

  const V behind{float(cos(ground[1])), float(sin(ground[1])), 0};
  const Scene scenes{in<Shape>(solids), in<Lamp>(lights), int(N), int(L),
                     Ground{float(ground[0]), behind, float(ground[2]), float(ground[3])}};
  backend.each(B * height * width, 256,
               TracePixel{scenes, in<Pinhole<float>>(cameras), in<int64_t>(seeds), height, width,
                          int(samples), int(bounces), out<float>(image), out<float>(depth),
                          out<int64_t>(index)});
  return {image, depth, index};
}

}  // namespace dp::trace
