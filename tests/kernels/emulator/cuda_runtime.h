// Enough of CUDA to run csrc's .cu files on the CPU: a block is a set of real threads.
#pragma once

#include <barrier>
#include <thread>
#include <utility>

#include "common/tensor.h"

#define __global__
#define __launch_bounds__(threads)
#define __CUDA_ARCH__ 800
#define CUDA CPU  // the dispatch key under which the kernels register
#define DeviceGuard NoGuard
#define aoti_torch_get_current_cuda_stream(device, stream) 0

namespace torch::stable::accelerator {
struct NoGuard {
  explicit NoGuard(int) {}
};
}  // namespace torch::stable::accelerator

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
using cudaError_t = int;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = 0;

inline thread_local dim3 gridDim, blockIdx, threadIdx;
inline thread_local std::barrier<>* block_barrier;

inline void __syncthreads() { block_barrier->arrive_and_wait(); }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid grid"; }

template <typename... Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** args, int,
                             cudaStream_t) {
  if (grid.x == 0) return 1;
  for (unsigned b = 0; b < grid.x; ++b) {
    std::barrier<> barrier(block.x);
    std::vector<std::jthread> threads;
    for (unsigned t = 0; t < block.x; ++t) {
      threads.emplace_back([&, t] {
        gridDim = grid, blockIdx = b, threadIdx = t, block_barrier = &barrier;
        [&]<size_t... I>(std::index_sequence<I...>) {
          kernel(*static_cast<Args*>(args[I])...);
        }(std::index_sequence_for<Args...>{});
      });
    }
  }
  return cudaSuccess;
}
