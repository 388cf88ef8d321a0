// Attention with an online softmax, following FlashAttention-2, on the CPU.
//
// Scores are computed transposed, with one row for each key and the queries across the lanes of a
// vector. The softmax's maximum and sum then need no reduction across lanes. No sum depends on the
// number of threads, so neither do the results.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

// clang-format off
#include "simd/vector.h"
#include "attention/matmul.h"
#include "attention/packing.h"
#include "attention/blocks.h"
#include "attention/forward.h"
#include "attention/backward.h"
// clang-format on

namespace dp::attention::DP_ISA_NAME {

// These are what one thread runs. A task of the first two is a split, and of the last a sequence.
inline void forward(const Problem& problem, simd::TaskQueue& tasks) {
  dispatch_dtype(problem.dtype, [&](auto stored) {
    Forward<simd::Widened<decltype(stored)>> pass(problem);
    for (int64_t task; tasks.take(task);) pass.run(task);
  });
}

inline void backward(const Problem& problem, simd::TaskQueue& tasks) {
  dispatch_dtype(problem.dtype, [&](auto stored) {
    Backward<simd::Widened<decltype(stored)>> pass(problem);
    for (int64_t task; tasks.take(task);) pass.run(task);
  });
}

inline void merge_splits(const Problem& problem, simd::TaskQueue& tasks) {
  dispatch_dtype(problem.dtype, [&](auto stored) {
    Backward<simd::Widened<decltype(stored)>> pass(problem);
    for (int64_t sequence; tasks.take(sequence);) pass.merge(sequence);
  });
}

}  // namespace dp::attention::DP_ISA_NAME
