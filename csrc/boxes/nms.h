// The rules by which one detection suppresses another, and the job that the kernels are given.
//
// A rule loads a record as a `Solid`. Only solids whose discs meet are compared.
#pragma once

#include "boxes/iou.h"

namespace dp::boxes {

template <typename T>
struct ByOverlap {
  using Stored = T;
  static constexpr int kWidth = 7;
  T threshold;
  bool in_3d;

  template <typename Real>
  DP_HD Solid<Real> load(const T* record) const {
    return Solid<Real>::load(record, in_3d);
  }

  DP_HD double compare(const Solid<double>& a, const Solid<double>& b) const { return iou(a, b); }

  // Rounded as the IoU op's result is, so that an IoU which equals the threshold stays a tie.
  DP_HD bool clashes(double iou) const { return T(iou) > threshold; }
};

template <typename T>
struct ByCenter {
  using Stored = T;
  static constexpr int kWidth = 2;
  T window_x, window_y;

  template <typename Real>
  DP_HD Solid<Real> load(const T* record) const {
    Solid<Real> point = Solid<Real>::empty();
    if (0 * record[0] + 0 * record[1] == 0) {  // both are finite
      const Real x = window_x, y = window_y;
      point.disc = Disc<Real>::around(record[0], record[1], sqrt(x * x + y * y) / 2);
    }
    return point;
  }

  template <typename Real>
  DP_HD bool compare(const Solid<Real>& a, const Solid<Real>& b) const {
    return (fabs(T(a.disc.x - b.disc.x)) < window_x) & (fabs(T(a.disc.y - b.disc.y)) < window_y);
  }

  DP_HD bool clashes(bool within) const { return within; }
};

template <typename Rule>
struct Suppression {
  Rule rule;
  const typename Rule::Stored* records;  // [batch, count, Rule::kWidth]
  const int64_t* order;                  // [batch, count]: indices by falling score
  const int64_t* labels;                 // [batch, count], or null
  int64_t batch, count, max_keep;
  int64_t *kept, *kept_counts;  // [batch, max_keep] and [batch]

  DP_HD int64_t ranked(int64_t b, int64_t rank) const {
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
