// Runs work items on torch's CPU threads. common/cuda.cuh offers the same interface for the GPU. A
// work item is a callable that computes the part of a result that has one index.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "common/tensor.h"

// Compiles a loop, and all that it calls, once per instruction set; the loader picks one.
#if !defined(__x86_64__) || !defined(__linux__) || defined(__clang__)
#define DP_MULTI_ISA
#elif __GNUC__ >= 12
#define DP_MULTI_ISA \
  [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define DP_MULTI_ISA [[gnu::target_clones("avx512f", "avx2", "default"), gnu::flatten]]
#endif

namespace dp {

template <typename Item>
DP_MULTI_ISA void run_range(const Item item, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) item(i);
}

// Call this on a large, contiguous result before writing it. Faulting in its 4 kB pages one by one
// takes longer than most of our kernels do.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = uintptr_t(data);
  const uintptr_t first = (start + kHuge - 1) / kHuge * kHuge,
                  end = (start + bytes) / kHuge * kHuge;
  if (bytes >= 16 * kHuge) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline void prefer_huge_pages(const Tensor& t) {
  prefer_huge_pages(t.data_ptr(), t.numel() * t.element_size());
}

// A queue of the task numbers below `count`, from which threads take one at a time.
struct Tasks {
  const int64_t count;
  std::atomic<int64_t> next = 0;

  bool take(int64_t& task) { return (task = next++) < count; }
};

struct Cpu {
  static constexpr int kPacket = 16;  // rays that one thread traces together

  explicit Cpu(const Tensor&) {}

  // Calls item(i) for every i below `count`. A thread takes at least `grain` of them.
  template <typename Item>
  void each(int64_t count, int64_t grain, const Item& item) const {
    torch::stable::parallel_for(0, count, grain,
                                [&](int64_t begin, int64_t end) { run_range(item, begin, end); });
  }

  // Calls worker(tasks) once on each thread, which then takes tasks until none are left. This suits
  // tasks that are of uneven size or need scratch memory.
  template <typename Worker>
  void share(int64_t count, const Worker& worker) const {
    Tasks tasks{count};
    const int64_t threads = lesser<int64_t>(count, torch::stable::get_num_threads());
    each(threads, 1, [&](int64_t) { worker(tasks); });
  }

  // Calls item(i, lane, lanes), which handles channels lane, lane + lanes, ... of row i.
  template <typename Item>
  void each_row(int64_t count, int64_t grain, const Item& item) const {
    each(count, grain, [item](int64_t i) { item(i, 0, 1); });
  }
};

}  // namespace dp
