// Overlaps on the GPU. Pairwise IoU uses float32 where that is precise enough; the rest, float64.
#include "boxes/iou_binding.h"
#include "boxes/tile.cuh"

namespace dp::boxes {
namespace {

// One launch, with no workspace: each block takes the sines of its own boxes.
template <typename T>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 4 ? 4 : 2)
    pairwise_kernel(Pairwise<T> job, bool in_3d, T* result) {
  __shared__ Entry<T> rows[kRows], columns[kBlock];
  const int64_t across = ceil_div(job.m, kBlock), down = ceil_div(job.n, kRows);
  const int t = threadIdx.x;
  const auto load = [&](const T* record) {
    return Entry<T>::of(Solid<T>::load(record, in_3d), record);
  };

  for (int64_t tile = blockIdx.x; tile < job.batch * down * across; tile += gridDim.x) {
    const int64_t band = tile / across, batch = band / down;
    const int64_t top = band % down * kRows, left = tile % across * kBlock;
    const int height = lesser<int64_t>(job.n - top, kRows);
    const int width = lesser<int64_t>(job.m - left, kBlock);
    const auto none = Entry<T>::empty();
    if (t < kRows) rows[t] = t < height ? load(job.a + (batch * job.n + top + t) * 7) : none;
    columns[t] = t < width ? load(job.b + (batch * job.m + left + t) * 7) : none;

    // The few overlaps replace these zeros while they are still in the cache.
    T *corner = result + (batch * job.n + top) * job.m + left, *cell = corner + t;
    for (int row = t < width ? height : 0; row > 0; --row, cell += job.m) *cell = 0;
    __syncthreads();

    const Disc<T> own = columns[t].box.disc;
    const uint64_t near = row_bits([&](int row) { return own.meets(rows[row].box.disc); });
    visit_pairs(near, [&](int row, int column) {
      const Entry<T> a = rows[row], b = columns[column];
      corner[row * job.m + column] =
          a.suits && b.suits ? iou(a.box, b.box) : exact_iou(a.record, b.record, in_3d);
    });
    __syncthreads();
  }
}

template <typename T>
struct LoadExact {
  const T* records;
  bool in_3d;
  Exact* boxes;

  DP_HD void operator()(int64_t i) const { boxes[i] = Exact::load(records + i * 7, in_3d); }
};

// A warp per box of `a`. Its sums have a fixed order, so they repeat exactly.
template <Measure kind, typename T>
__global__ void __launch_bounds__(kBlock)
    pairwise_backward_kernel(Pairwise<T> job, const Exact* columns, const T* grad, T* grad_a) {
  constexpr int kWarps = kBlock / kWarp;
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp; row < job.batch * job.n;
       row += int64_t(gridDim.x) * kWarps) {
    const Exact a = Exact::load(job.a + row * 7, kind == Measure::kIou3d);
    const Exact* b = columns + row / job.n * job.m;
    double sums[7] = {};
    for (int64_t j = lane; j < job.m; j += kWarp) {
      if (!a.disc.meets(b[j].disc)) continue;
      const Measured pair = measure<kind>(a, b[j]);
      DP_UNROLL
      for (int f = 0; f < 7; ++f)
        sums[f] += Measured::weighted(pair.gradient[f], grad[row * job.m + j]);
    }
    DP_UNROLL
    for (int f = 0; f < 7; ++f) {
      const double sum = warp_sum(sums[f]);
      if (lane == 0) grad_a[row * 7 + f] = T(sum);
    }
  }
}

// Work item: the measure of one pair or, given `grad`, the gradient of its first box.
template <Measure kind, typename T, bool backward>
struct AlignedItem {
  Aligned<T> job;
  const T* grad;
  T* result;

  DP_HD void operator()(int64_t i) const {
    constexpr bool in_3d = kind != Measure::kIouBev;
    const Measured pair =
        measure<kind>(Exact::load(job.a + i * 7, in_3d), Exact::load(job.b + i * 7, in_3d));
    if constexpr (backward) {
      DP_UNROLL
      for (int f = 0; f < 7; ++f)
        result[i * 7 + f] = T(Measured::weighted(pair.gradient[f], grad[i]));
    } else {
      result[i] = T(pair.value);
    }
  }
};

struct IouKernels : Cuda {
  using Cuda::Cuda;

  template <typename T>
  void pairwise(const Pairwise<T>& job, bool in_3d, T* result) const {
    const int64_t tiles = job.batch * ceil_div(job.n, kRows) * ceil_div(job.m, kBlock);
    launch(pairwise_kernel<T>, tiles, job, in_3d, result);
  }

  template <Measure kind, typename T>
  void pairwise_backward(const Pairwise<T>& job, const T* grad, T* grad_a) const {
    const Tensor columns = workspace<Exact>(job.batch * job.m);
    each(job.batch * job.m, 0, LoadExact<T>{job.b, kind == Measure::kIou3d, out<Exact>(columns)});
    launch(pairwise_backward_kernel<kind, T>, ceil_div(job.batch * job.n, kBlock / kWarp), job,
           in<Exact>(columns), grad, grad_a);
  }

  template <Measure kind, typename T>
  void aligned(const Aligned<T>& job, T* result) const {
    each(job.count, 0, AlignedItem<kind, T, false>{job, nullptr, result});
  }

  template <Measure kind, typename T>
  void aligned_backward(const Aligned<T>& job, const T* grad, T* grad_a) const {
    each(job.count, 0, AlignedItem<kind, T, true>{job, grad, grad_a});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) { register_iou<IouKernels>(m); }

}  // namespace dp::boxes
