// What one CPU thread does of deformable attention.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "simd/channels.h"
//
#include "deformable/sample.h"
//
#include "deformable/corners.h"
//
#include "deformable/query.h"
//
#include "deformable/packed.h"

namespace dp::deformable::DP_ISA_NAME {

template <typename Stored>
void forward_queries(const Problem& p, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    prefetch_query<Stored>(p, i + 2, 0, p.heads);
    forward_query<Stored>(p, i / p.queries, i, 0, p.heads);
  }
}

// A task is `per_task` consecutive queries.
inline void forward(const Problem& p, int64_t per_task, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    for (int64_t task; tasks.take(task);) {
      const int64_t begin = task * per_task;
      forward_queries<decltype(stored)>(p, begin, lesser(begin + per_task, p.batch * p.queries));
    }
  });
}

template <typename Stored, typename Real = Widened<Stored>>
void backward_heads(const Problem& p, int64_t b, int first, int end, Real* sums) {
  for (int64_t pixel = b * p.pixels; pixel < (b + 1) * p.pixels; ++pixel) {
    std::fill_n(sums + (pixel * p.heads + first) * p.channels, (end - first) * p.channels, Real(0));
  }
  for (int64_t i = b * p.queries; i < (b + 1) * p.queries; ++i) {
    prefetch_query<Stored>(p, i + 2, first, end);
    backward_query<Stored>(p, b, i, first, end, sums);
  }
}

// A task is one of `parts` ranges of one sample's heads. No two add to the same row of `sums`.
inline void backward(const Problem& p, int64_t parts, void* sums, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for (int64_t task; tasks.take(task);) {
      const int64_t part = task % parts;
      backward_heads<Stored>(p, task / parts, part * p.heads / parts, (part + 1) * p.heads / parts,
                             static_cast<Widened<Stored>*>(sums));
    }
  });
}

// A task is one of `parts` ranges of the queries, for one head of one sample.
inline void packed_forward(const Problem& p, int64_t parts, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    PackedHead<decltype(stored)> packed(p);
    for (int64_t task; tasks.take(task);) {
      const int64_t part = task % parts;
      const int64_t head = task / parts;
      packed.forward(head / p.heads, head % p.heads, part * p.queries / parts,
                     (part + 1) * p.queries / parts);
    }
  });
}

// A task is one head of one sample.
inline void packed_backward(const Problem& p, void* sums, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    PackedHead<Stored> packed(p);
    for (int64_t task; tasks.take(task);) {
      packed.backward(task / p.heads, task % p.heads, static_cast<Widened<Stored>*>(sums));
    }
  });
}

}  // namespace dp::deformable::DP_ISA_NAME
