// The rules by which one detection suppresses another, and the arguments of the NMS kernels.
//
// A rule loads each detection as a `RotatedBox`. Only detections whose bounding circles intersect
// are compared. `compare` takes the higher-ranked one first, and `suppresses` interprets its
// result. Only boxes whose IoU exceeds `min_iou()` can suppress each other.
#pragma once

#include "boxes/iou.h"

namespace dp::boxes {

// A box suppresses another if their IoU exceeds the threshold.
template <typename T>
struct IouRule {
  using Stored = T;
  static constexpr int kWidth = 7;
  T threshold;
  bool in_3d;

  template <typename Real>
  DP_HD RotatedBox<Real> load(const T* record) const {
    return RotatedBox<Real>::load(record, in_3d);
  }

  DP_HD double compare(const RotatedBox<double>& a, const RotatedBox<double>& b) const {
    return iou(a, b);
  }

  // The IoU is rounded to T, as the IoU op's result is, so that one which equals the threshold does
  // not suppress.
  DP_HD bool suppresses(double iou) const { return T(iou) > threshold; }

  DP_HD double min_iou() const { return threshold; }
};

// A centre suppresses another that is closer than the window along both axes. Each is loaded
// as a box of the window's size, so two that are this close overlap.
template <typename T>
struct CenterRule {
  using Stored = T;
  static constexpr int kWidth = 2;
  T window_x, window_y;

  template <typename Real>
  DP_HD RotatedBox<Real> load(const T* record) const {
    RotatedBox<Real> point = RotatedBox<Real>::empty();
    const bool finite = 0 * record[0] + 0 * record[1] == 0;
    if (finite && window_x > 0 && window_y > 0) {
      const Real x = window_x, y = window_y;
      point.circle = Circle<Real>::around(record[0], record[1], sqrt(x * x + y * y) / 2);
      point.half = {x / 2, y / 2, Real(0.5)};
    }
    return point;
  }

  template <typename Real>
  DP_HD bool compare(const RotatedBox<Real>& a, const RotatedBox<Real>& b) const {
    return (fabs(T(a.circle.x - b.circle.x)) < window_x) &
           (fabs(T(a.circle.y - b.circle.y)) < window_y);
  }

  DP_HD bool suppresses(bool within) const { return within; }

  DP_HD double min_iou() const { return 0; }
};

// The inputs and outputs of one batched call.
template <typename Rule>
struct NmsProblem {
  Rule rule;
  const typename Rule::Stored* records;  // [batch, count, Rule::kWidth]
  const int64_t* order;                  // [batch, count]: indices by descending score
  const int64_t* labels;                 // [batch, count], or null
  int64_t batch, count, max_keep;
  int64_t *kept, *kept_counts;  // [batch, max_keep] and [batch]

  // The index of the detection that has this rank in sample b. Rank 0 has the highest score.
  DP_HD int64_t index_of_rank(int64_t b, int64_t rank) const {
    return clamp<int64_t>(order[b * count + rank], 0, count - 1);
  }
  DP_HD const typename Rule::Stored* record(int64_t b, int64_t index) const {
    return records + (b * count + index) * Rule::kWidth;
  }
  DP_HD int64_t label(int64_t b, int64_t index) const {
    return labels ? labels[b * count + index] : 0;
  }
};

}  // namespace dp::boxes
