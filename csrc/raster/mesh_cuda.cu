// A thread draws a small triangle, and a warp a large one. The keys lie where the faces will.
#include "common/cuda.cuh"
#include "raster/mesh_binding.h"

namespace dp::mesh {

constexpr int kSmall = 128;  // pixels in a window

template <typename T>
struct Prepare {
  Views<T> views;
  Corner* corners;

  DP_HD void operator()(int64_t i) const {
    const int64_t V = views.vertex_count;
    if (i < views.count * V) corners[i] = views.corner(i / V, i % V);
    if (i < views.count * views.pixels()) reinterpret_cast<Key*>(views.face)[i] = kNothing;
  }
};

template <typename T>
struct Resolve {
  Views<T> views;

  DP_HD void operator()(int64_t i) const { views.write(i, reinterpret_cast<Key*>(views.face)[i]); }
};

// Draws face `i` of the batch, in steps of `lanes` columns.
template <typename T>
__device__ void draw_face(const Views<T>& views, const Corner* corners, int64_t i, Window window,
                          int lane, int lanes) {
  const int64_t view = i / views.face_count, f = i % views.face_count;
  const Triangle triangle = views.triangle(view, f, corners + view * views.vertex_count);
  Key* keys = reinterpret_cast<Key*>(views.face) + view * views.pixels();
  for (int v = window.top; v <= window.bottom; ++v) {
    for (int u = window.left + lane; u <= window.right; u += lanes) {
      const Key key = triangle.key(u, v, f);
      if (key != kNothing) atomicMin(keys + int64_t(v) * views.width + u, key);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock) draw_faces(Views<T> views, const Corner* corners) {
  const int64_t count = views.count * views.face_count, stride = int64_t(gridDim.x) * kBlock;
  const int lane = threadIdx.x % kWarp;
  const auto window_of = [&](int64_t i) {
    const int64_t view = i / views.face_count;
    return views.window(view, i % views.face_count, corners + view * views.vertex_count);
  };
  for (int64_t i = int64_t(blockIdx.x) * kBlock + threadIdx.x; i - lane < count; i += stride) {
    const Window window = i < count ? window_of(i) : Window{0, 0, -1, -1};
    const int64_t area = window.area();
    if (area > 0 && area <= kSmall) draw_face(views, corners, i, window, 0, 1);
    for (unsigned large = __ballot_sync(kAllLanes, area > kSmall); large; large &= large - 1) {
      const int64_t shared = i - lane + __ffsll(large) - 1;
      draw_face(views, corners, shared, window_of(shared), lane, kWarp);
    }
  }
}

struct GpuPainter {
  template <typename T>
  static void draw(const Tensor& peer, const Views<T>& views) {
    const Cuda gpu(peer);
    const Tensor corners = gpu.workspace<Corner>(views.count * views.vertex_count);
    gpu.each(views.count * greater(views.vertex_count, views.pixels()), 0,
             Prepare<T>{views, out<Corner>(corners)});
    gpu.launch(draw_faces<T>, ceil_div(views.count * views.face_count, kBlock), views,
               in<Corner>(corners));
    gpu.each(views.count * views.pixels(), 0, Resolve<T>{views});
  }
};

}  // namespace dp::mesh

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("rasterize_meshes", TORCH_BOX(&dp::mesh::rasterize_meshes<dp::mesh::GpuPainter>));
}
