#include "common/cpu.h"
#include "trace/binding.h"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "trace_scenes(Tensor shapes, Tensor lamps, Tensor projection, Tensor seeds, float[] ground, "
      "int height, int width, int samples, int bounces) -> (Tensor, Tensor, Tensor)");
  m.def(
      "trace_surfaces(Tensor shapes, Tensor lamps, Tensor projection, float[] ground, "
      "SymInt height, SymInt width, int samples) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("trace_scenes", TORCH_BOX(&dp::trace::trace_scenes<dp::Cpu>));
  m.impl("trace_surfaces", TORCH_BOX(&dp::trace::trace_surfaces<dp::Cpu>));
}
