// Enough of CUDA to run csrc's .cu files on the CPU.
//
// A thread is a fibre that runs until its next barrier or warp exchange. Lanes and warps take their
// turns in random order, and a warp runs as far ahead as it may, so a missing barrier gives a wrong
// result. Threads that stop at different barriers fail the launch. A kernel that strides gets only a
// few blocks, which exercises that.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

#include "common/tensor.h"

#define __CUDA_ARCH__ 800
#define __CUDA_ARCH_LIST__ 800
#define DP_MAX_BLOCKS 3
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
  unsigned x, y = 0;
  dim3(unsigned x = 0) : x(x) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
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
  std::array<char, 32> offered, shown;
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

// Returns a function from a lane of the warp to the value that it gave.
template <typename T>
auto exchange(const T& value, int line, unsigned mask = ~0u) {
  static_assert(sizeof(T) <= sizeof(Fibre::offered));
  std::memcpy(&fibres[threadIdx.x].offered, &value, sizeof(T));
  pause(line, mask);
  return [lanes = fibres + threadIdx.x / 32 * 32](int lane) {
    T given;
    std::memcpy(&given, &lanes[lane].shown, sizeof(T));
    return given;
  };
}

}  // namespace emulator

#define __syncthreads() emulator::pause(-__LINE__)

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::pause(line, mask);
}

inline unsigned __ballot_sync(unsigned, bool vote, int line = __builtin_LINE()) {
  const auto vote_of = emulator::exchange(vote, line);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(vote_of(lane)) << lane;
  return votes;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int apart, int line = __builtin_LINE()) {
  return emulator::exchange(value, line, mask)(threadIdx.x % 32 ^ apart);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int from, int width = 32, int line = __builtin_LINE()) {
  return emulator::exchange(value, line, mask)(threadIdx.x % 32 / width * width + from % width);
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line);
}

template <typename T>
T __ldg(const T* at) {
  if (uintptr_t(at) % sizeof(T)) std::abort();  // a GPU would fault
  return *at;
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned __float2uint_rz(float x) { return fmin(fmax(x, 0), UINT32_MAX); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
#define __logf logf
#define __log2f log2f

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
  gridDim = grid;
  for (blockIdx = gridDim; blockIdx.x-- > 0;) {
    if (const cudaError_t error = emulator::run_block(block.x)) return error;
  }
  return cudaSuccess;
}
