// What one CPU thread does of deformable aggregation.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "simd/channels.h"
//
#include "deformable/sample.h"
//
#include "deformable/corners.h"
//
#include "aggregation/view.h"

namespace dp::aggregation::DP_ISA_NAME {

// How much of a row is prefetched. The processor's own prefetcher follows the rest of a longer one.
constexpr int64_t kPrefetchedBytes = 512;

// Prefetches the rows that a view samples in `maps`, which is laid out as one camera's features.
template <typename Stored, typename T>
DP_INLINE void prefetch_rows(const Problem& p, const View<Stored>& view, const T* maps) {
  if (!view.is_seen()) return;
  const int64_t bytes = lesser<int64_t>(p.channels() * sizeof(T), kPrefetchedBytes);
  for (int level = 0; level < p.levels; ++level) {
    const auto sample = view.sample(level);
    for (int k = 0; k < 4; ++k) {
      if (sample.row(k) < 0) continue;
      const char* row = reinterpret_cast<const char*>(maps + sample.row(k) * p.channels());
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 0, 2);
    }
  }
}

template <typename Stored>
DP_INLINE const Stored* features_of(const Problem& p, int64_t b, int camera) {
  return static_cast<const Stored*>(p.features) +
         (b * p.cameras + camera) * p.pixels * p.channels();
}

template <typename Stored, typename Real = Widened<Stored>>
DP_INLINE void add_view(const Problem& p, const View<Stored>& view, const Sums<Real>& sums) {
  for (int level = 0; level < p.levels; ++level) {
    const Sample<Real> sample = view.sample(level);
    for (int group = 0; group < p.groups; ++group) {
      const Real weight = view.weight(level, group);
      each_block<Real, kShortBlock>(p.width, [&](auto zeros, int64_t first, int count) {
        const int64_t channel = group * p.width + first;
        const auto corners = view.template corners<decltype(zeros)>(sample, channel, count);
        sums.add(channel, corners.blend(sample) * weight, count);
      });
    }
  }
}

// `sums` has room for one row.
template <typename Stored, typename Real = Widened<Stored>>
[[gnu::flatten]] void forward_anchor(const Problem p, int64_t anchor, Real* sums) {
  const int64_t b = anchor / p.anchors;
  std::fill_n(sums, p.channels(), Real(0));
  for (int camera = 0; camera < p.cameras; ++camera) {
    for (int point = 0; point < p.points; ++point) {
      if (point + 1 < p.points) {
        const View<Stored> next(p, b, anchor, point + 1, camera);
        prefetch_rows(p, next, features_of<Stored>(p, b, camera));
      }
      const View<Stored> view(p, b, anchor, point, camera);
      if (view.is_seen()) add_view(p, view, Sums<Real>{sums, nullptr});
    }
  }
  Stored* result = static_cast<Stored*>(p.result) + anchor * p.channels();
  each_block<Real, 1>(p.channels(), [&](auto zeros, int64_t first, int count) {
    zeros.load(sums + first, count).store(result + first, count);
  });
}

// A task is `per_task` consecutive anchors.
inline void forward(const Problem& p, int64_t per_task, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const simd::Scratch sums(p.channels() * sizeof(Widened<Stored>));
    for (int64_t task; tasks.take(task);) {
      const int64_t end = lesser((task + 1) * per_task, p.batch * p.anchors);
      for (int64_t anchor = task * per_task; anchor < end; ++anchor) {
        forward_anchor<Stored>(p, anchor, sums.as<Widened<Stored>>());
      }
    }
  });
}

template <typename Stored, typename Real = Widened<Stored>>
[[gnu::flatten]] void backward_camera(const Problem p, int64_t b, int camera, Real* sums) {
  const int64_t per_camera = p.pixels * p.channels();
  Real* const own_sums = sums + (b * p.cameras + camera) * per_camera;
  std::fill_n(own_sums, per_camera, Real(0));
  alignas(64) Real discarded[kShortBlock * kLanes<Real>] = {};
  for (int64_t anchor = b * p.anchors; anchor < (b + 1) * p.anchors; ++anchor) {
    for (int point = 0; point < p.points; ++point) {
      if (point + 1 < p.points) {
        const View<Stored> next(p, b, anchor, point + 1, camera);
        prefetch_rows(p, next, features_of<Stored>(p, b, camera));
        prefetch_rows(p, next, own_sums);
      }
      View<Stored>(p, b, anchor, point, camera).backward({sums, discarded});
    }
  }
}

// A task is one camera of one sample, so no two add to the same row of `sums`.
inline void backward(const Problem& p, void* sums, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for (int64_t task; tasks.take(task);) {
      backward_camera<Stored>(p, task / p.cameras, task % p.cameras,
                              static_cast<Widened<Stored>*>(sums));
    }
  });
}

}  // namespace dp::aggregation::DP_ISA_NAME
