// Checks the arguments of the ray tracers, allocates their results and launches their work items.
#pragma once

#include "common/tensor.h"
#include "trace/gbuffer.h"
#include "trace/trace.h"

namespace dp::trace {

// A batch of scenes and cameras, checked and unpacked on their device.
template <typename Backend>
struct [[gnu::visibility("hidden")]] SceneBatch {  // hidden, because torch's Tensor is
  static constexpr int W = Backend::kPacket;

  Tensor unpacked_shapes, unpacked_lamps, cameras;
  Scene scenes;
  Tiles<W> tiles;

  SceneBatch(const Backend& backend, const Tensor& shapes, const Tensor& lamps,
             const Tensor& projection, const std::vector<double>& ground, int64_t height,
             int64_t width) {
    const int64_t B = shapes.size(0), N = shapes.size(1), L = lamps.size(1);
    expect(shapes, "shapes", {B, N, Shape::kWidth}, ScalarType::Float, shapes);
    expect(lamps, "lamps", {B, L, Lamp::kWidth}, ScalarType::Float, shapes);
    expect(projection, "projection", {B, 3, 4}, ScalarType::Double, shapes);
    STD_TORCH_CHECK(ground.size() == 4, "ground must hold albedo, direction, start and radius");
    unpacked_shapes = unpack<Shape, float>(backend, shapes, Shape::kWidth);
    unpacked_lamps = unpack<Lamp, float>(backend, lamps, Lamp::kWidth);
    cameras = unpack<Pinhole<float>, double>(backend, projection, 12);
    const V behind{float(cos(ground[1])), float(sin(ground[1])), 0};
    scenes = {in<Shape>(unpacked_shapes), in<Lamp>(unpacked_lamps), int(N), int(L),
              Ground{float(ground[0]), behind, float(ground[2]), float(ground[3])}};
    tiles = {in<Pinhole<float>>(cameras), height, width};
  }
};

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> trace_scenes(Tensor shapes, Tensor lamps, Tensor projection,
                                                Tensor seeds, std::vector<double> ground,
                                                int64_t height, int64_t width, int64_t samples,
                                                int64_t bounces) {
  const int64_t B = shapes.size(0);
  expect(seeds, "seeds", {B}, ScalarType::Long, shapes);
  const Backend backend(shapes);
  const SceneBatch<Backend> batch(backend, shapes, lamps, projection, ground, height, width);
  Tensor image = empty(shapes, {B, height, width, 3}, ScalarType::Float);
  Tensor depth = empty(shapes, {B, height, width}, ScalarType::Float);
  Tensor index = empty(shapes, {B, height, width}, ScalarType::Long);
  backend.each(B * batch.tiles.per_image(), 16,
               TraceTile<Backend::kPacket>{batch.scenes, batch.tiles, in<int64_t>(seeds),
                                           int(samples), int(bounces), out<float>(image),
                                           out<float>(depth), out<int64_t>(index)});
  return {image, depth, index};
}

template <typename Backend>
std::tuple<Tensor, Tensor> trace_surfaces(Tensor shapes, Tensor lamps, Tensor projection,
                                          std::vector<double> ground, int64_t height, int64_t width,
                                          int64_t samples) {
  const int64_t B = shapes.size(0);
  const Backend backend(shapes);
  const SceneBatch<Backend> batch(backend, shapes, lamps, projection, ground, height, width);
  Tensor values = empty(shapes, {B, kLayers, 6 + lamps.size(1), height, width}, ScalarType::Float);
  Tensor index = empty(shapes, {B, kLayers, height, width}, ScalarType::Long);
  backend.each(B * batch.tiles.per_image(), 16,
               GBufferTile<Backend::kPacket>{batch.scenes, batch.tiles, int(samples),
                                             out<float>(values), out<int64_t>(index)});
  return {values, index};
}

}  // namespace dp::trace
