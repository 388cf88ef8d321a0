// Host-side support for the SIMD kernels: checking their arguments and allocating their memory.
#pragma once

#include <memory>
#include <new>

#include "common/cpu.h"
#include "common/strided.h"

namespace dp::simd {

// Allocates a dense CPU tensor whose axes lie in memory in `order`, from the outermost. Unlike
// `empty`, this bypasses the dispatcher.
inline Tensor empty_in_order(const Sizes& sizes, const Sizes& order, ScalarType dtype) {
  const Tensor result = allocate(nullptr, sizes, order, dtype);
  prefer_huge_pages(result);
  return result;
}

// Requires `t` to be a CPU tensor of these sizes and this dtype. It may have any strides.
inline void expect_strided(const Tensor& t, const char* name, const Sizes& sizes,
                           ScalarType dtype) {
  STD_TORCH_CHECK(t.is_cpu(), name, " is on the wrong device");
  dp::expect_strided(t, name, sizes, dtype, t);
}

// Uninitialised scratch memory that starts on a cache line.
class Scratch {
 public:
  explicit Scratch(size_t bytes) : memory_(new char[bytes + kLine]) {}

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kLine));
  }

 private:
  static constexpr int64_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

// Returns how many threads to use for `work`, if a thread is only worth waking for `grain` of it.
inline int64_t threads_for(double work, double grain) {
  return work < 2 * grain ? 1 : lesser<double>(work / grain, torch::stable::get_num_threads());
}

// Calls `work` once on each of `threads` threads.
template <typename Work>
void on_threads(int64_t threads, const Work& work) {
  threads == 1 ? work() : torch::stable::parallel_for(0, threads, 1, [&](auto, auto) { work(); });
}

}  // namespace dp::simd
