#include "common/cpu.h"
#include "raster/binding.h"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "rasterize_pillars(Tensor boxes, Tensor table, Tensor projection, SymInt height, "
      "SymInt width) -> (Tensor, Tensor, Tensor)");
  m.def("rasterize_pillars_backward(Tensor grad, Tensor index, SymInt rows) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("rasterize_pillars", TORCH_BOX(&dp::raster::rasterize_pillars<dp::Cpu>));
  m.impl("rasterize_pillars_backward", TORCH_BOX(&dp::raster::rasterize_pillars_backward<dp::Cpu>));
}
