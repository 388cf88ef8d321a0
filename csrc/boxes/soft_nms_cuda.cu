// Soft NMS on the GPU, in one launch and without any synchronisation with the host.
//
// A block takes a sample, and each thread owns every kBlock-th box. Keeping a box takes one
// barrier, at which the threads agree on the best. Each then lowers those of its own boxes that are
// near it.
#include "boxes/soft_nms.h"
#include "common/cuda.cuh"

namespace dp::boxes {
namespace {

// The boxes of a sample. One that is kept or dropped has the score 0, and a circle that meets none.
struct Waiting {
  RotatedBox64* boxes;
  Circle<double>* circles;  // apart from the boxes, so that a scan reads nothing else
  double* scores;
  int64_t count;

  DP_DEVICE Waiting of_sample(int64_t b) const {
    return {boxes + b * count, circles + b * count, scores + b * count, count};
  }

  DP_DEVICE void remove(int64_t i) const {
    scores[i] = 0;
    circles[i].radius = NAN;
  }

  DP_DEVICE Contender best_of_thread() const {
    Contender best{0, -1};
    for (int64_t i = threadIdx.x; i < count; i += kBlock) {
      if (scores[i] > best.score) best = {scores[i], i};
    }
    return best;
  }
};

// Returns the best of the threads' contenders. Successive calls must take turns between two arrays.
DP_DEVICE Contender best_of_block(Contender best, Contender (&by_warp)[kBlock / kWarp]) {
  for (int apart = kWarp / 2; apart > 0; apart /= 2) {
    const double score = __shfl_xor_sync(kAllLanes, best.score, apart);
    const Contender other{score, __shfl_xor_sync(kAllLanes, best.index, apart)};
    if (other.outranks(best)) best = other;
  }
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = best;
  __syncthreads();
  for (const Contender& other : by_warp) {
    if (other.outranks(best)) best = other;
  }
  return best;
}

// Lowers this thread's boxes for the one that was kept. It first lists those that are near, so that
// a warp's lanes compute their IoUs together.
template <typename T>
DP_DEVICE void lower_own(const SoftNmsProblem<T>& problem, int64_t b, const Waiting& waiting,
                         int64_t kept) {
  constexpr int kListed = 32;
  const RotatedBox64 box = waiting.boxes[kept];
  const int64_t label = problem.label(b, kept);
  for (int64_t first = threadIdx.x; first < waiting.count; first += kListed * kBlock) {
    const int count = lesser<int64_t>(ceil_div(waiting.count - first, kBlock), kListed);
    unsigned near = 0;
    for (int k = 0; k < count; ++k) {
      const int64_t i = first + k * kBlock;
      near |= unsigned(box.circle.intersects(waiting.circles[i]) & (problem.label(b, i) == label))
              << k;
    }
    for (; near; near &= near - 1) {
      const int64_t i = first + lowest_bit(near) * kBlock;
      waiting.scores[i] = problem.lowered(waiting.scores[i], iou(box, waiting.boxes[i]));
      if (!problem.survives(waiting.scores[i])) waiting.remove(i);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock, 1)
    soft_nms_kernel(SoftNmsProblem<T> problem, Waiting all) {
  __shared__ Contender by_warp[2][kBlock / kWarp];

  for (int64_t b = blockIdx.x; b < problem.batch; b += gridDim.x) {
    const Waiting waiting = all.of_sample(b);
    for (int64_t i = threadIdx.x; i < problem.count; i += kBlock) {
      const RotatedBox64 box = problem.box(b, i);
      waiting.boxes[i] = box;
      waiting.circles[i] = box.circle;
      waiting.scores[i] = problem.scores[b * problem.count + i];
      if (!problem.survives(waiting.scores[i])) waiting.remove(i);
    }

    Contender own = waiting.best_of_thread();
    int64_t total = 0;
    for (; total < problem.max_keep; ++total) {
      const Contender best = best_of_block(own, by_warp[total % 2]);
      if (best.index < 0) break;
      if (best.index == own.index) {
        problem.write(b, total, best);
        waiting.remove(best.index);
      }
      lower_own(problem, b, waiting, best.index);
      if (own.index >= 0 && waiting.scores[own.index] != own.score) own = waiting.best_of_thread();
    }

    for (int64_t place = total + threadIdx.x; place < problem.max_keep; place += kBlock) {
      problem.write_padding(b, place);
    }
    if (threadIdx.x == 0) problem.kept_counts[b] = total;
    __syncthreads();
  }
}

struct SoftNmsOnGpu : Cuda {
  using Cuda::Cuda;

  template <typename T>
  void run(const SoftNmsProblem<T>& problem) const {
    const int64_t count = problem.batch * problem.count;
    const Tensor boxes = workspace<RotatedBox64>(count);
    const Tensor circles = workspace<Circle<double>>(count);
    const Tensor scores = workspace<double>(count);
    const Waiting waiting{out<RotatedBox64>(boxes), out<Circle<double>>(circles),
                          out<double>(scores), problem.count};
    launch(soft_nms_kernel<T>, problem.batch, problem, waiting);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("soft_nms", TORCH_BOX(&soft_nms<SoftNmsOnGpu>));
}

}  // namespace dp::boxes
