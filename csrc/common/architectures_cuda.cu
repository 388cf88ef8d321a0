// Tells Python which compute capabilities the CUDA kernels were compiled for, such as 80.
#include "common/cuda.cuh"

namespace dp {

Sizes architectures() {
  Sizes numbers = {__CUDA_ARCH_LIST__};
  for (int64_t& number : numbers) number /= 10;
  return numbers;
}

}  // namespace dp

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) { m.def("_cuda_architectures() -> int[]"); }

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CompositeExplicitAutograd, m) {
  m.impl("_cuda_architectures", TORCH_BOX(&dp::architectures));
}
