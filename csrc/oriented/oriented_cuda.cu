// The IoU of freely rotated boxes on the GPU. A warp gathers the pairs whose bounding spheres
// intersect, and computes 32 of them at a time.
#include "boxes/tile.cuh"
#include "oriented/binding.h"

namespace dp::oriented {
namespace {

using boxes::kRows, boxes::visit_pairs;

// A thread block takes a tile of kRows boxes of `a` by kBlock boxes of `b`.
template <typename T>
__global__ void __launch_bounds__(kBlock, 1) pairwise_kernel(Pairwise p, T* result) {
  const int64_t across = ceil_div(p.m, kBlock), down = ceil_div(p.n, kRows);
  for (int64_t tile = blockIdx.x; tile < p.batch * down * across; tile += gridDim.x) {
    const int64_t band = tile / across, sample = band / down;
    const int64_t top = band % down * kRows, left = tile % across * kBlock;
    const OrientedBox *a = p.a + sample * p.n + top, *b = p.b + sample * p.m + left;
    T* const corner = result + (sample * p.n + top) * p.m + left;
    uint64_t near = 0;
    for (int row = 0; left + threadIdx.x < p.m && row < lesser<int64_t>(p.n - top, kRows); ++row) {
      corner[row * p.m + threadIdx.x] = 0;
      near |= uint64_t(is_near(a[row], b[threadIdx.x])) << row;
    }
    visit_pairs(near, [&](int row, int column) {
      corner[row * p.m + column] = T(overlap(a[row], b[column]).iou);
    });
  }
}

__device__ V sum_over_warp(V p) { return {warp_sum(p.x), warp_sum(p.y), warp_sum(p.z)}; }

// A warp takes one box of `a`. Its sums have a fixed order, so the result is deterministic.
template <typename T>
__global__ void __launch_bounds__(kBlock, 1)
    pairwise_backward_kernel(Pairwise p, Upstream<T> grad, T* grad_a) {
  constexpr int kWarps = kBlock / kWarp, kColumns = kRows * kWarp;
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp; row < p.batch * p.n;
       row += int64_t(gridDim.x) * kWarps) {
    const int64_t sample = row / p.n;
    Gradient sum = {};
    for (int64_t left = 0; left < p.m; left += kColumns) {
      const OrientedBox* b = p.b + sample * p.m + left;
      uint64_t near = 0;
      for (int j = lane; j < lesser<int64_t>(p.m - left, kColumns); j += kWarp) {
        near |= uint64_t(is_near(p.a[row], b[j])) << j / kWarp;
      }
      visit_pairs(near, [&](int bit, int thread) {
        const int j = bit * kWarp + thread % kWarp;
        add_gradient(p.a[row], b[j], grad(sample, row - sample * p.n, left + j), sum);
      });
    }
    sum = {sum_over_warp(sum.center), sum_over_warp(sum.size), sum_over_warp(sum.turn)};
    if (lane == 0) sum.store(p.a[row], grad_a + row * kWidth);
  }
}

// As `each_kernel`, which allows too few registers for these items on sm_120.
template <typename Item>
__global__ void __launch_bounds__(kSmallBlock, 1) aligned_kernel(int64_t count, Item item) {
  const int64_t stride = int64_t(gridDim.x) * kSmallBlock;
  for (int64_t i = int64_t(blockIdx.x) * kSmallBlock + threadIdx.x; i < count; i += stride) item(i);
}

struct OrientedKernels : Cuda {
  using Cuda::Cuda;

  template <typename Item>
  void aligned(int64_t count, const Item& item) const {
    launch<kSmallBlock>(aligned_kernel<Item>, ceil_div(count, kSmallBlock), count, item);
  }

  template <typename T>
  void pairwise(Pairwise p, T* result) const {
    launch(pairwise_kernel<T>, p.batch * ceil_div(p.n, kRows) * ceil_div(p.m, kBlock), p, result);
  }

  template <typename T>
  void pairwise_backward(Pairwise p, Upstream<T> grad, T* grad_a) const {
    launch(pairwise_backward_kernel<T>, ceil_div(p.batch * p.n, kBlock / kWarp), p, grad, grad_a);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) { register_oriented<OrientedKernels>(m); }

}  // namespace dp::oriented
