// Host-side support for the SIMD kernels: allocating their results and running them on threads.
#pragma once

#include <memory>
#include <new>

#include "common/cpu.h"

namespace dp::simd {

inline int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// Returns the dtype in which values of `dtype` are computed.
inline ScalarType widened(ScalarType dtype) {
  return dtype == ScalarType::Double ? dtype : ScalarType::Float;
}

// Allocates a dense CPU tensor whose axes lie in memory in `order`, from the outermost. This is
// several times as fast as `empty`, which goes through the dispatcher.
inline Tensor empty_in_order(const Sizes& sizes, const Sizes& order, ScalarType dtype) {
  Sizes strides(sizes.size());
  int64_t step = 1;
  for (size_t i = order.size(); i-- > 0; step *= sizes[order[i]]) strides[order[i]] = step;
  const auto shim_dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                  shim_dtype, aoti_torch_device_type_cpu(), 0,
                                                  &handle));
  const Tensor result(handle);
  prefer_huge_pages(result);
  return result;
}

// Requires `t` to be a CPU tensor of these sizes and this dtype. It may have any strides.
inline void expect_strided(const Tensor& t, const char* name, const Sizes& sizes,
                           ScalarType dtype) {
  STD_TORCH_CHECK(has_sizes(t, sizes), name, " has the wrong shape");
  STD_TORCH_CHECK(t.scalar_type() == dtype, name, " has the wrong dtype");
  STD_TORCH_CHECK(t.is_cpu(), name, " is on the wrong device");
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

// One thread's view of a shared queue of tasks. It takes runs of consecutive tasks, which tend to
// be neighbours in memory.
class TaskQueue {
 public:
  TaskQueue(Tasks& runs, int64_t count) : runs_(runs), count_(count) {}

  bool take(int64_t& task) {
    if (next_ == end_) {
      int64_t run;
      if (!runs_.take(run)) return false;
      next_ = count_ * run / runs_.count, end_ = count_ * (run + 1) / runs_.count;
    }
    task = next_++;
    return true;
  }

 private:
  Tasks& runs_;
  int64_t count_, next_ = 0, end_ = 0;
};

// Calls worker(queue) on up to `threads` threads, which share the task numbers below `count`.
template <typename Worker>
void run_tasks(int64_t count, int64_t threads, const Worker& worker) {
  threads = lesser(threads, count);
  Tasks runs{threads == 1 ? 1 : lesser(count, 32 * threads)};
  const auto work = [&](int64_t, int64_t) {
    TaskQueue queue(runs, count);
    worker(queue);
  };
  threads == 1 ? work(0, 1) : torch::stable::parallel_for(0, threads, 1, work);
}

// Returns how many threads to use for `work`, if a thread is only worth waking for `grain` of it.
inline int64_t threads_for(double work, double grain) {
  return work < 2 * grain ? 1 : lesser<double>(work / grain, torch::stable::get_num_threads());
}

}  // namespace dp::simd
