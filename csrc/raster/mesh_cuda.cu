// The mesh rasteriser for the GPU. One thread draws a small triangle, and a whole warp a large one.
// The output tensor of face indices serves as the z-buffer until the last kernel decodes it.
#include "common/cuda.cuh"
#include "raster/mesh_binding.h"

namespace dp::mesh {

constexpr int kSmall = 128;  // the most pixels in a small triangle's bounding rectangle

template <typename T>
struct Prepare {
  Views<T> views;
  ProjectedVertex* projected;

  DP_HD void operator()(int64_t i) const {
    const int64_t V = views.vertex_count;
    if (i < views.count * V) projected[i] = views.project(i / V, i % V);
    if (i < views.count * views.pixels()) reinterpret_cast<DepthKey*>(views.face)[i] = kNoHit;
  }
};

template <typename T>
struct Resolve {
  Views<T> views;

  DP_HD void operator()(int64_t i) const {
    views.write(i, reinterpret_cast<DepthKey*>(views.face)[i]);
  }
};

// Draws face `i` of the batch, in steps of `lanes` columns.
template <typename T>
__device__ void draw_face(const Views<T>& views, const ProjectedVertex* projected, int64_t i,
                          PixelRect rect, int lane, int lanes) {
  const int64_t view = i / views.face_count, f = i % views.face_count;
  const Triangle triangle = views.triangle(view, f, projected + view * views.vertex_count);
  DepthKey* keys = reinterpret_cast<DepthKey*>(views.face) + view * views.pixels();
  for (int v = rect.top; v <= rect.bottom; ++v) {
    for (int u = rect.left + lane; u <= rect.right; u += lanes) {
      const DepthKey key = triangle.key(u, v, f);
      if (key != kNoHit) atomicMin(keys + int64_t(v) * views.width + u, key);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock)
    draw_faces(Views<T> views, const ProjectedVertex* projected) {
  const int64_t count = views.count * views.face_count, stride = int64_t(gridDim.x) * kBlock;
  const int lane = threadIdx.x % kWarp;
  const auto rect_of = [&](int64_t i) {
    const int64_t view = i / views.face_count;
    return views.rect(view, i % views.face_count, projected + view * views.vertex_count);
  };
  for (int64_t i = int64_t(blockIdx.x) * kBlock + threadIdx.x; i - lane < count; i += stride) {
    const PixelRect rect = i < count ? rect_of(i) : PixelRect{0, 0, -1, -1};
    const int64_t area = rect.area();
    if (area > 0 && area <= kSmall) draw_face(views, projected, i, rect, 0, 1);
    for (unsigned large = __ballot_sync(kAllLanes, area > kSmall); large; large &= large - 1) {
      const int64_t shared = i - lane + __ffsll(large) - 1;
      draw_face(views, projected, shared, rect_of(shared), lane, kWarp);
    }
  }
}

struct GpuRasterizer {
  template <typename T>
  static void draw(const Tensor& peer, const Views<T>& views) {
    const Cuda gpu(peer);
    const Tensor projected = gpu.workspace<ProjectedVertex>(views.count * views.vertex_count);
    gpu.each(views.count * greater(views.vertex_count, views.pixels()), 0,
             Prepare<T>{views, out<ProjectedVertex>(projected)});
    gpu.launch(draw_faces<T>, ceil_div(views.count * views.face_count, kBlock), views,
               in<ProjectedVertex>(projected));
    gpu.each(views.count * views.pixels(), 0, Resolve<T>{views});
  }
};

}  // namespace dp::mesh

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("rasterize_meshes", TORCH_BOX(&dp::mesh::rasterize_meshes<dp::mesh::GpuRasterizer>));
}
