// The IoU kernels for the GPU. A pair of float32 boxes is computed in float32 and, only if that is
// not precise enough, again in float64.
#include "boxes/iou_binding.h"
#include "boxes/tile.cuh"

namespace dp::boxes {
namespace {

// Computes the IoU matrix in one launch. It needs no workspace, because each thread block computes
// the sines and cosines of its own tile's boxes.
template <bool kIsRatio, typename T>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 4 ? 4 : 2)
    pairwise_kernel(Pairwise<T> problem, bool in_3d, T* result) {
  __shared__ TileBox<T> rows[kRows], columns[kBlock];
  const int64_t across = ceil_div(problem.m, kBlock), down = ceil_div(problem.n, kRows);
  const int t = threadIdx.x;
  const auto load = [&](const T* record) {
    return TileBox<T>::of(RotatedBox<T>::load(record, in_3d));
  };

  for (int64_t tile = blockIdx.x; tile < problem.batch * down * across; tile += gridDim.x) {
    const int64_t band = tile / across, batch = band / down;
    const int64_t top = band % down * kRows, left = tile % across * kBlock;
    const int height = lesser<int64_t>(problem.n - top, kRows);
    const int width = lesser<int64_t>(problem.m - left, kBlock);
    const T *a = problem.a + (batch * problem.n + top) * 7,
            *b = problem.b + (batch * problem.m + left) * 7;
    const auto none = TileBox<T>::empty();
    if (t < kRows) rows[t] = t < height ? load(a + t * 7) : none;
    columns[t] = t < width ? load(b + t * 7) : none;

    // Most pairs do not overlap, so zeros are written first. The few IoUs that are not zero replace
    // them while they are still in the cache.
    T *corner = result + (batch * problem.n + top) * problem.m + left, *cell = corner + t;
    for (int row = t < width ? height : 0; row > 0; --row, cell += problem.m) *cell = 0;
    __syncthreads();

    const Circle<T> own = columns[t].box.circle;
    const uint64_t near = row_bits([&](int row) { return own.intersects(rows[row].box.circle); });
    const uint64_t imprecise = attempt_pairs(near, [&](int row, int column) {
      const TileBox<T> first = rows[row], second = columns[column];
      T& value = corner[row * problem.m + column];
      return kIsRatio ? estimate_iou(first, second, value)
                      : estimate_volume(first.box, second.box, value);
    });
    if constexpr (sizeof(T) == 4) {
      visit_pairs(imprecise, [&](int row, int column) {
        corner[row * problem.m + column] =
            overlap_in_float64<kIsRatio>(a + row * 7, b + column * 7, in_3d);
      });
    }
    __syncthreads();
  }
}

template <Metric kind, typename Real, typename T>
__device__ RotatedBox<Real> load_box(const T* record) {
  return RotatedBox<Real>::load(record, is_3d(kind));
}

// Adds the weighted gradient of `a` to `sums` and returns true, unless T is not precise enough.
template <Metric kind, typename T>
__device__ bool add_gradient(const RotatedBox<T>& a, const RotatedBox<T>& b, T weight,
                             T (&sums)[7]) {
  const ValueAndGradient<T> pair = compute_metric<kind>(a, b);
  bool precise = true;
  if constexpr (sizeof(T) == 4) precise = FloatPrecision(a, b).gradient_is_precise<kind>();
  DP_UNROLL
  for (int f = 0; f < 7; ++f) sums[f] += precise ? pair.weighted(pair.gradient[f], weight) : 0;
  return precise;
}

// Sums each of the seven fields over the warp. Lane f returns the sum of field f.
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

// Computes in float64 the gradient of `a` against the columns that the warp has marked, and returns
// it as sum_fields does. Bit i of a lane's `marked` stands for box 32 i + lane of `b`. It is not
// inlined, so that its registers do not limit the float32 path.
template <Metric kind>
__device__ __noinline__ double gradients_in_float64(const float* a, const float* b,
                                                    const float* weights, uint64_t marked) {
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
  RotatedBox<T>* boxes;

  DP_HD void operator()(int64_t i) const { boxes[i] = RotatedBox<T>::load(records + i * 7, in_3d); }
};

// Each warp computes the gradient of one box of `a`, over 2,048 boxes of `b` at a time. A lane adds
// at most 64 terms in T, and the total is kept in float64. The sums have a fixed order, so the
// result is deterministic.
template <Metric kind, typename T>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 4 ? 2 : 1)
    pairwise_backward_kernel(Pairwise<T> problem, const RotatedBox<T>* columns, const T* grad,
                             T* grad_a) {
  constexpr int kWarps = kBlock / kWarp, kColumns = kRows * kWarp;
  __shared__ RotatedBox<T> rows[kWarps];  // in registers, they would spill
  RotatedBox<T>& a = rows[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
       row < problem.batch * problem.n; row += int64_t(gridDim.x) * kWarps) {
    __syncwarp();
    if (lane == 0) a = load_box<kind, T>(problem.a + row * 7);
    __syncwarp();

    const int64_t start = row / problem.n * problem.m;
    double total = 0;
    for (int64_t left = 0; left < problem.m; left += kColumns) {
      const int64_t first = start + left;
      const int width = lesser<int64_t>(problem.m - left, kColumns);
      const RotatedBox<T>* b = columns + first;
      const T* weights = grad + row * problem.m + left;
      uint64_t near = 0;
      for (int j = lane; j < width; j += kWarp) {
        near |= uint64_t(a.circle.intersects(b[j].circle)) << j / kWarp;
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
          total += gradients_in_float64<kind>(problem.a + row * 7, problem.b + first * 7, weights,
                                              imprecise);
        }
      }
    }
    if (lane < 7) grad_a[row * 7 + lane] = T(total);
  }
}

// Work item: computes the metric of one pair or, if `backward`, the gradient of its first box.
template <Metric kind, typename T, bool backward>
struct AlignedItem {
  using Stored = T;
  Aligned<T> problem;
  const T* grad;
  T* result;

  // Computes in Real, and returns whether that was precise enough.
  template <typename Real>
  __device__ bool attempt(int64_t i) const {
    const RotatedBox<Real> a = load_box<kind, Real>(problem.a + i * 7);
    const RotatedBox<Real> b = load_box<kind, Real>(problem.b + i * 7);
    const ValueAndGradient<Real> pair = compute_metric<kind>(a, b);
    if constexpr (backward) {
      const Real weight = grad[i];
      DP_UNROLL
      for (int f = 0; f < 7; ++f) result[i * 7 + f] = T(pair.weighted(pair.gradient[f], weight));
    } else {
      // A fused multiply-add can round a ratio above 1.
      result[i] = T(is_ratio(kind) ? lesser(pair.value, Real(1)) : pair.value);
    }
    if constexpr (sizeof(Real) == 4) {
      const FloatPrecision precision(a, b);
      return backward ? precision.gradient_is_precise<kind>()
                      : precision.value_is_precise<kind>(pair.value);
    } else {
      return true;
    }
  }
};

// Repeats an item in float64. It is not inlined, so that its registers do not limit the float32
// path.
template <typename Item>
__device__ __noinline__ void compute_in_float64(Item item, int64_t i) {
  item.template attempt<double>(i);
}

// Runs one thread per pair. Each thread block then compacts the pairs that need float64 into as few
// warps as it can.
template <typename Item>
__global__ void __launch_bounds__(kBlock, 1) aligned_kernel(Item item) {
  using T = typename Item::Stored;
  __shared__ unsigned count;
  __shared__ uint16_t imprecise[kBlock];
  const int t = threadIdx.x;
  for (int64_t first = int64_t(blockIdx.x) * kBlock; first < item.problem.count;
       first += int64_t(gridDim.x) * kBlock) {
    const bool failed = first + t < item.problem.count && !item.template attempt<T>(first + t);
    if constexpr (sizeof(T) == 4) {
      if (t == 0) count = 0;
      __syncthreads();
      if (failed) imprecise[atomicAdd(&count, 1u)] = t;
      __syncthreads();
      if (t < count) compute_in_float64(item, first + imprecise[t]);
      __syncthreads();
    }
  }
}

struct IouKernels : Cuda {
  using Cuda::Cuda;

  template <bool kIsRatio, typename T>
  void pairwise(const Pairwise<T>& problem, bool in_3d, T* result) const {
    const int64_t tiles = problem.batch * ceil_div(problem.n, kRows) * ceil_div(problem.m, kBlock);
    launch(pairwise_kernel<kIsRatio, T>, tiles, problem, in_3d, result);
  }

  template <Metric kind, typename T>
  void pairwise_backward(const Pairwise<T>& problem, const T* grad, T* grad_a) const {
    const Tensor columns = workspace<RotatedBox<T>>(problem.batch * problem.m);
    each(problem.batch * problem.m, 0,
         Load<T>{problem.b, is_3d(kind), out<RotatedBox<T>>(columns)});
    launch(pairwise_backward_kernel<kind, T>, ceil_div(problem.batch * problem.n, kBlock / kWarp),
           problem, in<RotatedBox<T>>(columns), grad, grad_a);
  }

  template <Metric kind, typename T>
  void aligned(const Aligned<T>& problem, T* result) const {
    using Item = AlignedItem<kind, T, false>;
    launch(aligned_kernel<Item>, ceil_div(problem.count, kBlock), Item{problem, nullptr, result});
  }

  template <Metric kind, typename T>
  void aligned_backward(const Aligned<T>& problem, const T* grad, T* grad_a) const {
    using Item = AlignedItem<kind, T, true>;
    launch(aligned_kernel<Item>, ceil_div(problem.count, kBlock), Item{problem, grad, grad_a});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) { register_iou<IouKernels>(m); }

}  // namespace dp::boxes
