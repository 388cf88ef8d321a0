// Checks the arguments of the mesh rasteriser and allocates its results.
#pragma once

#include "common/tensor.h"
#include "raster/mesh.h"

namespace dp::mesh {

// `Rasterizer::draw(peer, views)` fills the results.
template <typename Rasterizer>
std::tuple<Tensor, Tensor, Tensor> rasterize_meshes(Tensor vertices, Tensor faces,
                                                    Tensor projection, int64_t height,
                                                    int64_t width) {
  const int64_t B = projection.size(0), V = vertices.size(-2), F = faces.size(-2);
  const bool own_vertices = vertices.dim() == 3, own_faces = faces.dim() == 3;
  expect(vertices, "vertices", own_vertices ? Sizes{B, V, 3} : Sizes{V, 3}, vertices.scalar_type(),
         projection);
  expect(faces, "faces", own_faces ? Sizes{B, F, 3} : Sizes{F, 3}, ScalarType::Long, projection);
  expect(projection, "projection", {B, 3, 4}, ScalarType::Double, projection);
  STD_TORCH_CHECK(greater(F, greater(height, width)) < INT32_MAX,
                  "rasterize_meshes: the faces, the height and the width must be below 2^31 - 1");

  Tensor silhouette = empty(vertices, {B, height, width}, ScalarType::Bool);
  Tensor depth = empty(vertices, {B, height, width}, ScalarType::Float);
  Tensor face = empty(vertices, {B, height, width}, ScalarType::Long);
  dispatch_real(vertices, [&](auto real) {
    using T = decltype(real);
    if (face.numel() == 0) return;
    Rasterizer::draw(face,
                     Views<T>{in<T>(vertices), in<int64_t>(faces), in<double>(projection), B, V, F,
                              own_vertices * 3 * V, own_faces * 3 * F, int(height), int(width),
                              out<bool>(silhouette), out<float>(depth), out<int64_t>(face)});
  });
  return {silhouette, depth, face};
}

}  // namespace dp::mesh
