// Overlaps on the GPU. A pair of float32 boxes is computed in float32 and, only if that is not
// precise enough, again in float64.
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
  const auto load = [&](const T* record) { return Entry<T>::of(Solid<T>::load(record, in_3d)); };

  for (int64_t tile = blockIdx.x; tile < job.batch * down * across; tile += gridDim.x) {
    const int64_t band = tile / across, batch = band / down;
    const int64_t top = band % down * kRows, left = tile % across * kBlock;
    const int height = lesser<int64_t>(job.n - top, kRows);
    const int width = lesser<int64_t>(job.m - left, kBlock);
    const T *a = job.a + (batch * job.n + top) * 7, *b = job.b + (batch * job.m + left) * 7;
    const auto none = Entry<T>::empty();
    if (t < kRows) rows[t] = t < height ? load(a + t * 7) : none;
    columns[t] = t < width ? load(b + t * 7) : none;

    // The few overlaps replace these zeros while they are still in the cache.
    T *corner = result + (batch * job.n + top) * job.m + left, *cell = corner + t;
    for (int row = t < width ? height : 0; row > 0; --row, cell += job.m) *cell = 0;
    __syncthreads();

    const Disc<T> own = columns[t].box.disc;
    const uint64_t near = row_bits([&](int row) { return own.meets(rows[row].box.disc); });
    const uint64_t imprecise = attempt_pairs(near, [&](int row, int column) {
      const Entry<T> first = rows[row], second = columns[column];
      return estimate_iou(first, second, corner[row * job.m + column]);
    });
    if constexpr (sizeof(T) == 4) {
      visit_pairs(imprecise, [&](int row, int column) {
        corner[row * job.m + column] = exact_iou(a + row * 7, b + column * 7, in_3d);
      });
    }
    __syncthreads();
  }
}

template <Measure kind, typename Real, typename T>
__device__ Solid<Real> load_box(const T* record) {
  return Solid<Real>::load(record, kind != Measure::kIouBev);
}

// Adds the weighted gradient of `a` to `sums` and returns true, unless T is not precise enough.
template <Measure kind, typename T>
__device__ bool add_gradient(const Solid<T>& a, const Solid<T>& b, T weight, T (&sums)[7]) {
  const Measured<T> pair = measure<kind>(a, b);
  bool precise = true;
  if constexpr (sizeof(T) == 4) precise = FloatPrecision(a, b).suits_gradient<kind>();
  DP_UNROLL
  for (int f = 0; f < 7; ++f) sums[f] += precise ? pair.weighted(pair.gradient[f], weight) : 0;
  return precise;
}

// The sum over a warp of field f, in lane f.
template <typename T>
__device__ T sum_fields(const T (&fields)[7]) {
  T own = 0;
  DP_UNROLL
  for (int f = 0; f < 7; ++f) {
    const T sum = warp_sum(fields[f]);
    if (threadIdx.x % kWarp == f) own = sum;
  }
  return own;
}

// The float64 gradient of `a` against the warp's marked columns, as sum_fields gives it. Bit i of
// a lane's `marked` stands for box 32 i + lane of `b`. It is out of line, like exact_iou.
template <Measure kind>
__device__ __noinline__ double exact_gradients(const float* a, const float* b, const float* weights,
                                               uint64_t marked) {
  double sums[7] = {};
  visit_pairs(marked, [&](int bit, int thread) {
    const int j = bit * kWarp + thread % kWarp;
    add_gradient<kind, double>(load_box<kind, double>(a), load_box<kind, double>(b + j * 7),
                               weights[j], sums);
  });
  return sum_fields(sums);
}

template <typename T>
struct Load {
  const T* records;
  bool in_3d;
  Solid<T>* boxes;

  DP_HD void operator()(int64_t i) const { boxes[i] = Solid<T>::load(records + i * 7, in_3d); }
};

// A warp per box of `a`, which takes 2,048 columns at a time. A lane adds at most 64 terms in T,
// and the total is kept in float64. The sums have a fixed order, so they repeat exactly.
template <Measure kind, typename T>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 4 ? 2 : 1)
    pairwise_backward_kernel(Pairwise<T> job, const Solid<T>* columns, const T* grad, T* grad_a) {
  constexpr int kWarps = kBlock / kWarp, kColumns = kRows * kWarp;
  __shared__ Solid<T> rows[kWarps];  // in registers, they would spill
  Solid<T>& a = rows[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp; row < job.batch * job.n;
       row += int64_t(gridDim.x) * kWarps) {
    __syncwarp();
    if (lane == 0) a = load_box<kind, T>(job.a + row * 7);
    __syncwarp();

    const int64_t start = row / job.n * job.m;
    double total = 0;
    for (int64_t left = 0; left < job.m; left += kColumns) {
      const int64_t first = start + left;
      const int width = lesser<int64_t>(job.m - left, kColumns);
      const Solid<T>* b = columns + first;
      const T* weights = grad + row * job.m + left;
      uint64_t near = 0;
      for (int j = lane; j < width; j += kWarp) {
        near |= uint64_t(a.disc.meets(b[j].disc)) << j / kWarp;
      }

      T sums[7] = {};
      const auto add = [&](int bit, int thread) {
        const int j = bit * kWarp + thread % kWarp;
        return add_gradient<kind>(a, b[j], weights[j], sums);
      };
      if constexpr (sizeof(T) == 8) {
        visit_pairs(near, add);
        total += sum_fields(sums);
      } else {
        const uint64_t imprecise = attempt_pairs(near, add);
        total += sum_fields(sums);
        if (__ballot_sync(kAllLanes, imprecise != 0)) {
          total += exact_gradients<kind>(job.a + row * 7, job.b + first * 7, weights, imprecise);
        }
      }
    }
    if (lane < 7) grad_a[row * 7 + lane] = T(total);
  }
}

// Work item: the measure of one pair or, if `backward`, the gradient of its first box.
template <Measure kind, typename T, bool backward>
struct AlignedItem {
  using Stored = T;
  Aligned<T> job;
  const T* grad;
  T* result;

  // Computes in Real, and returns whether that was precise enough.
  template <typename Real>
  __device__ bool attempt(int64_t i) const {
    const Solid<Real> a = load_box<kind, Real>(job.a + i * 7);
    const Solid<Real> b = load_box<kind, Real>(job.b + i * 7);
    const Measured<Real> pair = measure<kind>(a, b);
    if constexpr (backward) {
      const Real weight = grad[i];
      DP_UNROLL
      for (int f = 0; f < 7; ++f) result[i * 7 + f] = T(pair.weighted(pair.gradient[f], weight));
    } else {
      result[i] = T(lesser(pair.value, Real(1)));  // a fused product can leave the union short
    }
    if constexpr (sizeof(Real) == 4) {
      const FloatPrecision precision(a, b);
      return backward ? precision.suits_gradient<kind>() : precision.suits_value<kind>(pair.value);
    } else {
      return true;
    }
  }
};

// Out of line, like exact_iou.
template <typename Item>
__device__ __noinline__ void compute_exactly(Item item, int64_t i) {
  item.template attempt<double>(i);
}

// A thread per pair. A block gathers the pairs that need float64 into as few warps as it can.
template <typename Item>
__global__ void __launch_bounds__(kBlock, 1) aligned_kernel(Item item) {
  using T = typename Item::Stored;
  __shared__ unsigned count;
  __shared__ uint16_t imprecise[kBlock];
  const int t = threadIdx.x;
  for (int64_t first = int64_t(blockIdx.x) * kBlock; first < item.job.count;
       first += int64_t(gridDim.x) * kBlock) {
    const bool failed = first + t < item.job.count && !item.template attempt<T>(first + t);
    if constexpr (sizeof(T) == 4) {
      if (t == 0) count = 0;
      __syncthreads();
      if (failed) imprecise[atomicAdd(&count, 1u)] = t;
      __syncthreads();
      if (t < count) compute_exactly(item, first + imprecise[t]);
      __syncthreads();
    }
  }
}

struct IouKernels : Cuda {
  using Cuda::Cuda;

  template <typename T>
  void pairwise(const Pairwise<T>& job, bool in_3d, T* result) const {
    const int64_t tiles = job.batch * ceil_div(job.n, kRows) * ceil_div(job.m, kBlock);
    launch(pairwise_kernel<T>, tiles, job, in_3d, result);
  }

  template <Measure kind, typename T>
  void pairwise_backward(const Pairwise<T>& job, const T* grad, T* grad_a) const {
    const Tensor columns = workspace<Solid<T>>(job.batch * job.m);
    each(job.batch * job.m, 0, Load<T>{job.b, kind == Measure::kIou3d, out<Solid<T>>(columns)});
    launch(pairwise_backward_kernel<kind, T>, ceil_div(job.batch * job.n, kBlock / kWarp), job,
           in<Solid<T>>(columns), grad, grad_a);
  }

  template <Measure kind, typename T>
  void aligned(const Aligned<T>& job, T* result) const {
    using Item = AlignedItem<kind, T, false>;
    launch(aligned_kernel<Item>, ceil_div(job.count, kBlock), Item{job, nullptr, result});
  }

  template <Measure kind, typename T>
  void aligned_backward(const Aligned<T>& job, const T* grad, T* grad_a) const {
    using Item = AlignedItem<kind, T, true>;
    launch(aligned_kernel<Item>, ceil_div(job.count, kBlock), Item{job, grad, grad_a});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) { register_iou<IouKernels>(m); }

}  // namespace dp::boxes
