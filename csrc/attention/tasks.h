// Shares attention's tasks among threads. They are of uneven size with ragged keys or border
// windows.
#pragma once

#include "common/cpu.h"

namespace dp::attention {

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
// If `in_order`, each task starts before the next, so a task may wait for an earlier one.
template <typename Worker>
void run_tasks(int64_t count, int64_t threads, bool in_order, const Worker& worker) {
  threads = lesser(threads, count);
  const int64_t most_runs = in_order ? count : 32 * threads;
  Tasks runs{threads == 1 ? 1 : lesser(count, most_runs)};
  const auto work = [&](int64_t, int64_t) {
    TaskQueue queue(runs, count);
    worker(queue);
  };
  threads == 1 ? work(0, 1) : torch::stable::parallel_for(0, threads, 1, work);
}

}  // namespace dp::attention
