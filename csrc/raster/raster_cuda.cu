#include "common/cuda.cuh"
#include "raster/binding.h"

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("rasterize_pillars", TORCH_BOX(&dp::raster::rasterize_pillars<dp::Cuda>));
  m.impl("rasterize_pillars_backward",
         TORCH_BOX(&dp::raster::rasterize_pillars_backward<dp::Cuda>));
}
