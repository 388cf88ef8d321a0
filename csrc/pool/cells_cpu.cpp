// Registers frustum_cells for the CPU. It has a file of its own so that it is compiled without
// fused multiply-adds, and gives the same cells on every instruction set.
#include "common/cpu.h"
#include "pool/cells.h"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "frustum_cells(Tensor projection, Tensor depths, SymInt height, SymInt width, "
      "float[] metric, int[] shape) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("frustum_cells", TORCH_BOX(&dp::pool::frustum_cells<dp::Cpu>));
}
