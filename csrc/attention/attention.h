// Attention with an online softmax, following FlashAttention-2, on the CPU.
//
// Scores are computed transposed, with one row for each key and the queries across the lanes of a
// vector. The softmax's maximum and sum then need no reduction across lanes. No sum depends on the
// number of threads, so neither do the results.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

// clang-format off
#include "simd/vector.h"
#include "simd/copy.h"
#include "attention/matmul.h"
#include "attention/packing.h"
#include "attention/mask.h"
#include "attention/dropout.h"
#include "attention/mask_gradient.h"
#include "attention/blocks.h"
#include "attention/forward.h"
#include "attention/few_queries.h"
#include "attention/backward.h"
// clang-format on

namespace dp::attention::DP_ISA_NAME {

template <typename Pass>
void run_pass(const Problem& problem, TaskQueue& tasks) {
  Pass pass(problem);
  for (int64_t task; tasks.take(task);) pass.run(task);
}

// These are what one thread runs. A task of the first two is a split, and of the last a sequence.
inline void forward(const Problem& problem, TaskQueue& tasks) {
  dispatch_dtype(problem.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using T = Widened<Stored>;
    if (has_few_queries<T>(problem)) return run_pass<FewQueries<Stored>>(problem, tasks);
    run_pass<Forward<T>>(problem, tasks);
  });
}

inline void backward(const Problem& problem, TaskQueue& tasks) {
  dispatch_dtype(problem.dtype, [&](auto stored) {
    run_pass<Backward<Widened<decltype(stored)>>>(problem, tasks);
  });
}

inline void merge_splits(const Problem& problem, TaskQueue& tasks) {
  dispatch_dtype(problem.dtype, [&](auto stored) {
    Backward<Widened<decltype(stored)>> pass(problem);
    for (int64_t sequence; tasks.take(sequence);) pass.merge(sequence);
  });
}

}  // namespace dp::attention::DP_ISA_NAME
