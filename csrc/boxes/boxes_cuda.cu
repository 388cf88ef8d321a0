#include "boxes/binding.h"
#include "common/cuda.cuh"

namespace dp::boxes {

struct BlockBarrier {
  DP_HD void operator()() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }
};

// A block per sample. Its threads all read the same flags, so they reach the barrier together.
__global__ void __launch_bounds__(kBlock) sweep_kernel(int64_t batch, Suppression job) {
  for (int64_t b = blockIdx.x; b < batch; b += gridDim.x) {
    job.sweep(b, threadIdx.x, kBlock, BlockBarrier{});
  }
}

void sweep_cuda(const Cuda& cuda, int64_t batch, const Suppression& job) {
  cuda.launch(sweep_kernel, batch, batch, job);
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  constexpr auto nms = &batched_nms_3d<Cuda, sweep_cuda>;
  m.impl("box_iou", TORCH_BOX(&box_iou<Cuda>));
  m.impl("box_iou_backward", TORCH_BOX(&box_iou_backward<Cuda>));
  m.impl("batched_nms_3d", TORCH_BOX(+nms));
}

}  // namespace dp::boxes
