// The parts of the CPU's greedy NMS that serve only centres.
#pragma once

#include <vector>

#include "boxes/bvh_bounds.h"
#include "boxes/nms.h"

namespace dp::boxes {

// Greedy NMS on one thread, for when no more than a few thousand centres are kept.
//
// Comparing two centres takes a few instructions, so it is quickest to compare each with all those
// kept so far, a vector at a time.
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

// An axis decides nothing if all the centres lie within the window's side of each other along it.
// This moves their boxes to 0 on such an axis, and makes them no longer than they are wide. The
// same ones are then kept, but a search can rule boxes out, which it cannot do with endless strips.
template <typename T>
void drop_spanned_axes(Window<T> window, RankedBox* boxes, int64_t count) {
  Vec3<double> low{HUGE_VAL, HUGE_VAL, 0};
  Vec3<double> high = -low;
  bool spans_x = true;
  bool spans_y = true;
  for (int64_t i = 0; i < count; ++i) {
    if (boxes[i].box.is_empty()) continue;
    const Vec3<double> center{boxes[i].box.circle.x, boxes[i].box.circle.y, 0};
    low = elementwise_min(low, center);
    high = elementwise_max(high, center);
    spans_x = T(high.x - low.x) < window.x;
    spans_y = T(high.y - low.y) < window.y;
    if (!spans_x && !spans_y) return;
  }
  const T shorter = lesser(window.x, window.y);
  const CenterRule<T, Window<T>> rule{{spans_x ? shorter : window.x, spans_y ? shorter : window.y}};
  for (int64_t i = 0; i < count; ++i) {
    RotatedBox64& box = boxes[i].box;
    if (box.is_empty()) continue;
    const T center[2] = {spans_x ? 0 : T(box.circle.x), spans_y ? 0 : T(box.circle.y)};
    box = rule.template load<double>(center);
  }
}

}  // namespace dp::boxes
