// Runs work items on a tensor's GPU and torch's current stream. See common/cpu.h for the interface.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include "common/tensor.h"

#define DP_DEVICE __device__ __forceinline__
// Put this before a loop that must not be unrolled, since its body fills the registers.
#ifdef __CUDACC__
#define DP_KEEP_LOOP _Pragma("unroll 1")
#else
#define DP_KEEP_LOOP
#endif

// The most blocks of a kernel that strides over whatever is left. The tests' emulator has fewer.
#ifndef DP_MAX_BLOCKS
#define DP_MAX_BLOCKS (1 << 20)
#endif

namespace dp {

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, torch::headeronly::Half>;

constexpr int kBlock = 256;
constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

DP_HD unsigned lanes_below(int lane) { return (1u << lane) - 1; }

template <typename T>
__device__ T warp_sum(T x) {
  for (int apart = kWarp / 2; apart > 0; apart /= 2) x += __shfl_xor_sync(kAllLanes, x, apart);
  return x;
}

// Transposes the 4 x 4 matrix whose rows are the values of four lanes that are `stride` apart.
template <typename T>
DP_DEVICE void transpose_over_lanes(T (&values)[4], int stride, unsigned mask) {
  const auto exchange = [&](T& low, T& high, int apart) {
    const bool is_higher = threadIdx.x & apart;
    const T got = __shfl_xor_sync(mask, is_higher ? low : high, apart);
    low = is_higher ? got : low;
    high = is_higher ? high : got;
  };
  exchange(values[0], values[1], stride);
  exchange(values[2], values[3], stride);
  exchange(values[0], values[2], 2 * stride);
  exchange(values[1], values[3], 2 * stride);
}

// Returns the address `count` steps of `bytes` after `start`, which is in global memory.
template <typename T>
DP_DEVICE T* advanced(T* start, unsigned count, unsigned bytes) {
#ifdef __CUDACC__
  // Left to itself, the compiler may take ten instructions for this, which then limit a kernel.
  size_t at;
  asm("mad.wide.u32 %0, %1, %2, %3;"
      : "=l"(at)
      : "r"(count), "r"(bytes), "l"(__cvta_generic_to_global(start)));
  return static_cast<T*>(__cvta_global_to_generic(at));
#else
  return reinterpret_cast<T*>(uintptr_t(start) + uint64_t(count) * bytes);
#endif
}

// Makes the compiler keep an address in registers, where it would compute it again at each use.
template <typename T>
DP_DEVICE void keep([[maybe_unused]] T*& address) {
#ifdef __CUDACC__
  asm volatile("" : "+l"(address));
#endif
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

  // For a kernel whose blocks stride over the work.
  template <int kThreads = kBlock, typename... Args>
  void launch(void (*kernel)(Args...), int64_t blocks, Args... args) const {
    launch_whole<kThreads>(kernel, lesser<int64_t>(blocks, DP_MAX_BLOCKS), args...);
  }

  // For a kernel that needs all its blocks. There must be fewer than 2^31.
  template <int kThreads, typename... Args>
  void launch_whole(void (*kernel)(Args...), unsigned blocks, Args... args) const {
    if (blocks == 0) return;
    const dim3 grid(blocks);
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
