// The mesh rasteriser for the CPU. Each thread draws a band of one view's rows into its own
// z-buffer, which stays in its cache.
#include "common/cpu.h"
#include "raster/mesh_binding.h"

namespace dp::mesh {
namespace {

constexpr int64_t kBandPixels = 1 << 17;
constexpr int kLanes = 4;  // most triangles are no wider, so a row is one vector

template <typename T>
DP_MULTI_ISA void draw_band(const Views<T> views, int64_t view, int top, int rows,
                            ProjectedVertex* __restrict projected, DepthKey* __restrict keys) {
  const int64_t stride = int64_t(views.width) + kLanes;
  for (int64_t v = 0; v < views.vertex_count; ++v) projected[v] = views.project(view, v);
  std::fill_n(keys, rows * stride, kNoHit);

  for (int64_t f = 0; f < views.face_count; ++f) {
    PixelRect rect = views.rect(view, f, projected);
    rect.top = greater(rect.top, top), rect.bottom = lesser(rect.bottom, top + rows - 1);
    if (rect.area() == 0) continue;
    const Triangle triangle = views.triangle(view, f, projected);
    for (int u = rect.left; u <= rect.right; u += kLanes) {
      for (int v = rect.top; v <= rect.bottom; ++v) {
        DepthKey* run = keys + (v - top) * stride + u;
        DP_VECTORISE
        for (int i = 0; i < kLanes; ++i) {
          const DepthKey key = triangle.key(u + i, v, f);
          run[i] = lesser(run[i], u + i <= rect.right ? key : kNoHit);
        }
      }
    }
  }

  for (int row = 0; row < rows; ++row) {
    const int64_t first = (view * views.height + top + row) * views.width;
    DP_VECTORISE
    for (int u = 0; u < views.width; ++u) views.write(first + u, keys[row * stride + u]);
  }
}

struct Rasterizer {
  template <typename T>
  static void draw(const Tensor& peer, const Views<T>& views) {
    const int rows = clamp<int64_t>(kBandPixels / views.width, 1, views.height);
    const int64_t bands = ceil_div(views.height, rows);
    Cpu(peer).share(views.count * bands, [&](Tasks& tasks) {
      std::vector<ProjectedVertex> projected(views.vertex_count);
      std::vector<DepthKey> keys(rows * (int64_t(views.width) + kLanes));
      for (int64_t task; tasks.take(task);) {
        const int top = task % bands * rows;
        draw_band(views, task / bands, top, lesser(rows, views.height - top), projected.data(),
                  keys.data());
      }
    });
  }
};

}  // namespace
}  // namespace dp::mesh

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "rasterize_meshes(Tensor vertices, Tensor faces, Tensor projection, SymInt height, "
      "SymInt width) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("rasterize_meshes", TORCH_BOX(&dp::mesh::rasterize_meshes<dp::mesh::Rasterizer>));
}
