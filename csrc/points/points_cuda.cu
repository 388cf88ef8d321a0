#include "common/cuda.cuh"
#include "points/points.h"

namespace dp::points {
namespace {

struct GpuBackend : Cuda {
  using Cuda::Cuda;
  static constexpr int kPoints = 1;
  static constexpr auto zeros = dp::zeros;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("locate_points", TORCH_BOX(&locate_points<GpuBackend>));
}

}  // namespace dp::points
