#include "common/cuda.cuh"
#include "trace/binding.h"

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("trace_scenes", TORCH_BOX(&dp::trace::trace_scenes<dp::Cuda>));
  m.impl("trace_surfaces", TORCH_BOX(&dp::trace::trace_surfaces<dp::Cuda>));
}
