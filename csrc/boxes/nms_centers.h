// Greedy NMS of centres on one CPU thread, for when no more than a few thousand are kept.
//
// Comparing two centres takes a few instructions, so it is quickest to compare each with all those
// kept so far, a vector at a time.
#pragma once

#include <vector>

#include "boxes/nms.h"

namespace dp::boxes {

template <typename Rule>
class CenterScan {
 public:
  using T = typename Rule::Stored;

  // Takes the centres record_of(i) in order, and calls keep(i) for at least the first `max_keep`
  // that are kept. Returns false if it gave up, because so many are kept that a search is quicker.
  template <typename RecordOf, typename Keep>
  bool run(const Rule rule, int64_t count, int64_t max_keep, const RecordOf& record_of,
           const Keep& keep) {
    int64_t kept = 0;
    for (int64_t first = 0; first < count && kept < max_keep; first += kBatch) {
      if (kept > kMostKept) return false;
      T x[kBatch], y[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        const T* center = record_of(lesser(first + i, count - 1));
        x[i] = center[0] + 0 * center[0] + 0 * center[1], y[i] = center[1];  // NaN unless finite
      }
      Flag is_suppressed[kBatch] = {};
      const auto suppress_by = [&](T kept_x, T kept_y) {
        DP_UNROLL
        for (int i = 0; i < kBatch; i += kVector) {
          DP_VECTORISE
          for (int k = i; k < i + kVector; ++k) {
            is_suppressed[k] |= -Flag(rule.is_within(x[k] - kept_x, y[k] - kept_y));
          }
        }
      };
      kept_.resize(greater<size_t>(kept_.size(), kept + kBatch));
      for (int64_t j = 0; j < kept; ++j) suppress_by(kept_[j].x, kept_[j].y);
      for (int i = 0; i < lesser<int64_t>(count - first, kBatch); ++i) {
        if (is_suppressed[i]) continue;
        keep(first + i), kept_[kept++] = {x[i], y[i]};
        suppress_by(x[i], y[i]);
      }
    }
    return true;
  }

 private:
  using Flag = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  static constexpr int kVector = 64 / sizeof(T), kBatch = 4 * kVector;
  static constexpr int64_t kMostKept = 256 * kVector;  // measured on AMD Zen 5

  struct Center {
    T x, y;
  };
  std::vector<Center> kept_;
};

}  // namespace dp::boxes
