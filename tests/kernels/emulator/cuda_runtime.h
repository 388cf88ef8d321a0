// Enough of CUDA to run csrc's .cu files on the CPU.
//
// A thread is a fibre that runs until its next barrier or warp exchange. Lanes and warps take their
// turns in random order, and a warp runs as far ahead as it may, so a missing barrier gives a wrong
// result. Threads that stop at different barriers fail the launch. Grids are cut to a few blocks,
// which exercises each kernel's stride.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <bit>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

#include "common/tensor.h"

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __noinline__
#define __forceinline__ inline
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
using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

inline dim3 gridDim, blockIdx, threadIdx;

namespace emulator {

constexpr int kThreads = 256, kFinished = 0;
constexpr cudaError_t kDiverged = "the lanes of one mask stopped at different exchanges";

struct Fibre {
  jmp_buf place;
  int stop;  // the line of a warp's exchange, minus the line of a block's barrier, or kFinished
  unsigned mask;  // the lanes that take part in its exchange
  double offered, shown;
};

inline Fibre fibres[kThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline std::minstd_rand chance;

[[gnu::noinline]] inline void pause(int stop, unsigned mask = ~0u) {
  Fibre& self = fibres[threadIdx.x];
  self.stop = stop, self.mask = mask;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(int thread) {
  threadIdx = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread].place, 1);
}

[[gnu::noinline]] inline void start(int thread) {
  alignas(64) static char stacks[kThreads][1 << 17];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = sizeof(stacks[thread])};
  makecontext(
      &context,
      [] {
        for (;; kernel()) pause(kFinished);
      },
      0);
  threadIdx = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

template <int count>
std::array<int, count> shuffled() {
  std::array<int, count> order;
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  return order;
}

inline cudaError_t run_block(int threads) {
  do {
    for (const int warp : shuffled<kThreads / 32>()) {
      if (32 * warp >= threads) continue;
      Fibre* lanes = fibres + 32 * warp;
      unsigned running = ~0u;
      while (running) {
        for (const int lane : shuffled<32>()) {
          if (running >> lane & 1) resume(32 * warp + lane);
        }
        running = 0;
        for (int lane = 0; lane < 32; ++lane) {
          Fibre& self = lanes[lane];
          if (self.stop <= 0) continue;
          const Fibre& lowest = lanes[std::countr_zero(self.mask)];
          if (self.stop != lowest.stop || self.mask != lowest.mask) return kDiverged;
          running |= 1u << lane, self.shown = self.offered;
        }
        for (int lane = 0; lane < 32; ++lane) {
          if (running >> lane & 1 && lanes[lane].mask & ~running) return kDiverged;
        }
      }
    }
    for (int thread = 0; thread < threads; ++thread) {
      if (fibres[thread].stop != fibres[0].stop) return "a block diverged at a barrier";
    }
  } while (fibres[0].stop != kFinished);
  return cudaSuccess;
}

// Returns the warp's fibres, once each shows what it offered.
inline const Fibre* exchange(double value, int line, unsigned mask = ~0u) {
  fibres[threadIdx.x].offered = value;
  pause(line, mask);
  return fibres + threadIdx.x / 32 * 32;
}

}  // namespace emulator

#define __syncthreads() emulator::pause(-__LINE__)

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::pause(line, mask);
}

inline unsigned __ballot_sync(unsigned, bool vote, int line = __builtin_LINE()) {
  const auto* lanes = emulator::exchange(vote, line);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(lanes[lane].shown != 0) << lane;
  return votes;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int apart, int line = __builtin_LINE()) {
  return T(emulator::exchange(value, line, mask)[threadIdx.x % 32 ^ apart].shown);
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
template <typename T>
T atomicAdd(T* word, std::type_identity_t<T> step) {
  return std::exchange(*word, *word + step);
}
inline void atomicMax(int* word, int value) { *word = std::max(*word, value); }
inline void atomicMin(unsigned long long* word, unsigned long long value) {
  *word = std::min(*word, value);
}
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <typename Kernel, typename... Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** args, int,
                             cudaStream_t) {
  if (grid.x == 0 || block.x % 32 || block.x > emulator::kThreads) return "invalid configuration";
  emulator::kernel = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Args*>(args[I])...);
    }(std::index_sequence_for<Args...>{});
  };
  for (int thread = 0; thread < int(block.x); ++thread) emulator::start(thread);
  gridDim = std::min(grid.x, 3u);
  for (blockIdx = gridDim; blockIdx.x-- > 0;) {
    if (const cudaError_t error = emulator::run_block(block.x)) return error;
  }
  return cudaSuccess;
}
