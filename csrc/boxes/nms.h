// The rules by which one detection suppresses another, and the arguments of the NMS kernels.
//
// A rule loads each detection as a `RotatedBox`. Only detections whose bounding circles intersect
// are compared. `compare` takes the higher-ranked one first, and `suppresses` interprets its
// result. Only boxes whose IoU exceeds `min_iou()` can suppress each other.
#pragma once

#include <cmath>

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

// The offsets that are smaller than (x, y) along both axes.
template <typename T>
struct Window {
  T x, y;

  DP_HD bool is_empty() const { return !(x > 0 && y > 0); }
  DP_HD Vec3<T> reach() const { return {x, y, 0}; }
  DP_HD bool holds(T dx, T dy) const { return (fabs(dx) < x) & (fabs(dy) < y); }
};

// The offsets for which sqrt(dx * dx + dy * dy), with each step rounded to T, is at most a radius.
template <typename T>
struct Disc {
  T radius, largest_square;

  static Disc of(T radius) {
    T square = radius * radius;
    while (square > 0 && std::sqrt(square) > radius) square = std::nextafter(square, T(0));
    for (T next;
         (next = std::nextafter(square, T(INFINITY))) > square && std::sqrt(next) <= radius;) {
      square = next;
    }
    return {radius, square};
  }

  DP_HD bool is_empty() const { return false; }

  // Its margins cover rounding, and offsets whose squares underflow.
  DP_HD Vec3<T> reach() const {
    const T padded = greater(radius * T(1.00001), T(1e-15));
    return {padded, padded, 0};
  }

  DP_HD bool holds(T dx, T dy) const { return square(dx) + square(dy) <= largest_square; }

 private:
  // A GPU would otherwise fuse the product with the sum, and decide some pairs differently.
  static DP_HD T square(T x) {
#if defined(__CUDA_ARCH__) && defined(__CUDACC__)
    return sizeof(T) == 4 ? __fmul_rn(x, x) : __dmul_rn(x, x);
#else
    return x * x;
#endif
  }
};

// A centre suppresses another if the `Region`, a `Window` or a `Disc`, holds their offset. Each is
// loaded as a box as large as the region's reach, so two that are this close overlap.
template <typename T, typename Region>
struct CenterRule {
  using Stored = T;
  static constexpr int kWidth = 2;
  Region region;

  template <typename Real>
  DP_HD RotatedBox<Real> load(const T* record) const {
    RotatedBox<Real> point = RotatedBox<Real>::empty();
    const bool finite = 0 * record[0] + 0 * record[1] == 0;
    if (finite && !region.is_empty()) {
      const Real x = region.reach().x, y = region.reach().y;
      point.circle = Circle<Real>::around(record[0], record[1], sqrt(x * x + y * y) / 2);
      point.half = {x / 2, y / 2, Real(0.5)};
    }
    return point;
  }

  DP_HD bool is_within(T dx, T dy) const { return region.holds(dx, dy); }

  template <typename Real>
  DP_HD bool compare(const RotatedBox<Real>& a, const RotatedBox<Real>& b) const {
    return is_within(T(a.circle.x - b.circle.x), T(a.circle.y - b.circle.y));
  }

  DP_HD bool suppresses(bool within) const { return within; }

  DP_HD double min_iou() const { return 0; }
};

// The inputs and outputs of one batched call.
template <typename Rule>
struct NmsProblem {
  Rule rule;
  const Rule* rules;  // one for each label, or null if `rule` serves all
  int64_t rule_count;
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
  DP_HD bool has_rule(int64_t label) const { return !rules || (label >= 0 && label < rule_count); }
  DP_HD Rule rule_for(int64_t label) const {
    return rules && has_rule(label) ? rules[label] : rule;
  }
};

}  // namespace dp::boxes
