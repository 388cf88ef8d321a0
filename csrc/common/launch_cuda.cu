// Every launch of our kernels passes through this function, by the linker's --wrap option.
//
// Our CUDA runtime is linked statically and hides its symbols. This one is exported, so that a
// preloaded library, such as the tests' null GPU, can take the launches.
#ifdef __CUDACC__
#include <cuda_runtime.h>

using Launch = cudaError_t(const void*, dim3, dim3, void**, size_t, cudaStream_t);
extern "C" Launch __real_cudaLaunchKernel;

extern "C" [[gnu::visibility("default")]] cudaError_t __wrap_cudaLaunchKernel(
    const void* kernel, dim3 grid, dim3 block, void** args, size_t shared, cudaStream_t stream) {
  return __real_cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}
#endif
