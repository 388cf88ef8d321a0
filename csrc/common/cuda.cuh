// Runs work items on a tensor's GPU and torch's current stream. See common/cpu.h for the interface.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include "common/tensor.h"

namespace dp {

constexpr int kBlock = 256;
constexpr int kWarp = 32;
constexpr int64_t kMaxBlocks = 1 << 20;  // kernels stride over whatever is left
constexpr unsigned kAllLanes = 0xffffffff;

DP_HD unsigned lanes_below(int lane) { return (1u << lane) - 1; }

template <typename T>
__device__ T warp_sum(T x) {
  for (int apart = kWarp / 2; apart > 0; apart /= 2) x += __shfl_xor_sync(kAllLanes, x, apart);
  return x;
}

// The block size for independent work items. Small blocks fill a multiprocessor better when an item
// takes many registers. Asking for three blocks at a time leaves the path tracer the 140 registers
// that it needs not to spill.
constexpr int kSmallBlock = 128;

template <typename Item>
__global__ void __launch_bounds__(kSmallBlock, 3) each_kernel(int64_t count, Item item) {
  const int64_t stride = int64_t(gridDim.x) * kSmallBlock;
  for (int64_t i = int64_t(blockIdx.x) * kSmallBlock + threadIdx.x; i < count; i += stride) item(i);
}

template <typename Item>
struct WarpPerRow {
  Item item;

  DP_HD void operator()(int64_t i) const { item(i / kWarp, int(i % kWarp), kWarp); }
};

class Cuda {
 public:
  static constexpr int kPacket = 1;

  explicit Cuda(const Tensor& t) : peer_(t), guard_(t.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(t.get_device_index(), &stream_));
  }

  template <int kThreads = kBlock, typename... Args>
  void launch(void (*kernel)(Args...), int64_t blocks, Args... args) const {
    if (blocks == 0) return;
    const dim3 grid(unsigned(lesser(blocks, kMaxBlocks)));
    void* pointers[] = {&args...};
    using Kernel = void(Args...);  // which CUDA 12 cannot deduce
    const cudaError_t status =
        cudaLaunchKernel<Kernel>(kernel, grid, dim3(kThreads), pointers, 0, cudaStream_t(stream_));
    STD_TORCH_CHECK(status == cudaSuccess, "CUDA launch failed: ", cudaGetErrorString(status));
  }

  template <typename Item>
  void each(int64_t count, int64_t, const Item& item) const {
    launch<kSmallBlock>(each_kernel<Item>, ceil_div(count, kSmallBlock), count, item);
  }

  template <typename Item>
  void each_row(int64_t count, int64_t grain, const Item& item) const {
    each(count * kWarp, grain, WarpPerRow<Item>{item});
  }

  // Memory for `count` objects from torch's allocator, which orders its reuse on the stream.
  template <typename T>
  Tensor workspace(int64_t count) const {
    return empty(peer_, {count * int64_t(sizeof(T))}, ScalarType::Byte);
  }

 private:
  const Tensor& peer_;
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};

}  // namespace dp
