// What one CPU thread does of deformable attention.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "simd/channels.h"
//
#include "deformable/sample.h"
//
#include "deformable/query.h"

namespace dp::deformable::DP_ISA_NAME {

// Prefetches the part of a later query's row of `data` that belongs to some heads. The processor's
// own prefetcher loses these streams among the samples' reads.
template <typename T>
DP_INLINE void prefetch(const Problem& p, const void* data, int64_t per_head, int64_t query,
                        int first, int end) {
  const int64_t later = lesser(query + 2, p.batch * p.queries - 1);
  const T* row = static_cast<const T*>(data) + later * p.heads * per_head;
  for (int64_t i = first * per_head; i < end * per_head; i += 64 / sizeof(T)) {
    __builtin_prefetch(row + i);
  }
}

template <typename Stored, typename Real = Widened<Stored>>
DP_INLINE void prefetch_query(const Problem& p, int64_t query, int first, int end) {
  prefetch<Real>(p, p.locations, 2 * p.points, query, first, end);
  prefetch<Real>(p, p.weights, p.points, query, first, end);
  prefetch<Stored>(p, p.result, p.channels, query, first, end);
  if (!p.grad_weights) return;
  prefetch<Real>(p, p.grad_locations, 2 * p.points, query, first, end);
  prefetch<Real>(p, p.grad_weights, p.points, query, first, end);
}

template <typename Stored>
[[gnu::flatten]] void forward_queries(const Problem p, int64_t begin, int64_t end) {
  alignas(64) Samples<Widened<Stored>> samples;
  for (int64_t i = begin; i < end; ++i) {
    prefetch_query<Stored>(p, i, 0, p.heads);
    Query<Stored>(p, i / p.queries, i, 0, p.heads).forward(samples);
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
[[gnu::flatten]] void backward_heads(const Problem p, int64_t b, int first, int end, Real* sums) {
  for (int64_t pixel = b * p.pixels; pixel < (b + 1) * p.pixels; ++pixel) {
    std::fill_n(sums + (pixel * p.heads + first) * p.channels, (end - first) * p.channels, Real(0));
  }
  alignas(64) Samples<Real> samples;
  alignas(64) Real discarded[kShortBlock * kLanes<Real>] = {};
  for (int64_t i = b * p.queries; i < (b + 1) * p.queries; ++i) {
    prefetch_query<Stored>(p, i, first, end);
    Query<Stored>(p, b, i, first, end).backward(samples, {sums, discarded});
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

}  // namespace dp::deformable::DP_ISA_NAME
