// Decides whether float32 is precise enough for a pair of boxes. The GPU computes the other pairs
// again in float64.
//
// A ratio may be off by kFloatError, and an intersection by that share of the smaller box. An
// intersection's gradient may be off by the IoU's limit times the union. A ratio's gradient may be
// off by kFloatError times its scale: 1 / W for x, y, dx and dy, 1 / H for z and dz, and L / W for
// the yaw. W and H are the larger width and the larger height of the two boxes, and L is the length
// of the box that is differentiated.
//
// The bounds are first-order estimates. Their factors were set by a random search with hill
// climbing against float64, with and without fused multiply-adds, so that the worst error found has
// a margin.
#pragma once

#include "boxes/metrics.h"

namespace dp::boxes {

constexpr float kFloatError = 1e-5f;

// Whether the box has an aspect ratio of at most 8. For two such boxes, `plain_iou` is within
// kFloatError.
//
// Rounding moves an edge in proportion to the boxes' length, and that changes the IoU in inverse
// proportion to their width. So the error grows with the aspect ratio.
DP_HD bool is_compact(const RotatedBox<float>& box) {
  const float length = greater(box.half.x, box.half.y), width = lesser(box.half.x, box.half.y);
  return length <= 8 * width && !is_nan(box.heading.c);  // as it is if out of range
}

// The float32 IoU without error compensation, which takes the fewest instructions.
DP_HD float plain_iou(const RotatedBox<float>& a, const RotatedBox<float>& b) {
  using Plain = RotatedBox<float, Heading<float>>;
  return iou(Plain{a.circle, a.z, a.half, {a.heading.c, a.heading.s}},
             Plain{b.circle, b.z, b.half, {b.heading.c, b.heading.s}});
}

// Estimates the rounding errors of float32 for one pair of boxes. This repeats parts of `iou` and
// `compute_metric`, and the compiler merges the two when it inlines them.
class FloatPrecision {
 public:
  DP_HD FloatPrecision(const RotatedBox<float>& a, const RotatedBox<float>& b)
      : a_(a), b_(b), pair_(Pair<float>::of(a, b)), footprints_(Footprints<float>::of(a, b)) {}

  // Whether `iou` is within kFloatError.
  DP_HD bool iou_is_precise() const { return in_range() & (iou_error() <= kFloatError); }

  DP_HD bool intersection_is_precise() const {
    const float height_error = 2 * kRoundoff * (a_.half.z + b_.half.z);
    const float error = (area_error() + 8 * kRoundoff * footprints_.intersection_area()) *
                            intersection_height(a_, b_) +
                        height_error * footprints_.intersection_area();
    return in_range() & (error <= kFloatError * lesser(a_.volume(), b_.volume()));
  }

  // Whether the value is within kFloatError. Two more conditions apply: an IoU may be zero only
  // where its gradient is, and a GIoU or DIoU must be below the IoU by more than the usual rounding
  // error.
  template <Metric kind>
  DP_HD bool value_is_precise(float value) const {
    if (a_.is_empty() | b_.is_empty()) return true;
    if constexpr (kind == Metric::kGiou3d || kind == Metric::kDiou3d) {
      const float error = value_error<kind>();
      return in_range() & is_near() & (error <= kFloatError) &
             (intersection() / union_size() - value > 1e-6f);
    } else {
      return (is_ratio(kind) ? iou_is_precise() : intersection_is_precise()) & !barely_touch();
    }
  }

  template <Metric kind>
  DP_HD bool gradient_is_precise() const {
    if (a_.is_empty() | b_.is_empty()) return true;
    bool suits = in_range() & !barely_touch() & (gradient_error<kind>() <= kFloatError);
    if constexpr (kind == Metric::kGiou3d) suits &= is_near() & !hull_ties();
    if constexpr (kind == Metric::kDiou3d) suits &= is_near() & !diameter_ties();
    return suits;
  }

  template <Metric kind>
  DP_HD float value_error() const {
    if constexpr (kind == Metric::kGiou3d) {
      const float filled = union_size() / (pair_.hull().value * pair_.enclosing_height().value);
      return iou_error() + hull_error() * filled + 8 * kRoundoff;
    }
    if constexpr (kind == Metric::kDiou3d) return iou_error() + 16 * kRoundoff;
    return iou_error();
  }

  // The estimated error of the gradient, divided by the scale that the top of this file defines.
  template <Metric kind>
  DP_HD float gradient_error() const {
    const float width = 2 * greater(lesser(a_.half.x, a_.half.y), lesser(b_.half.x, b_.half.y));
    const float height = 2 * greater(a_.half.z, b_.half.z);
    float error = (2 * area_error() + length_error() * width) * height * iou_per_volume();
    if constexpr (kind == Metric::kGiou3d) {
      const float length =
          2 * greater(greater(a_.half.x, a_.half.y), greater(b_.half.x, b_.half.y));
      error += hull_error() * (length * width / pair_.hull().value);
    }
    return error + 24 * kRoundoff;
  }

 private:
  static constexpr float kRoundoff = 0x1p-24f;  // the relative error of one rounding

  DP_HD bool in_range() const { return !is_nan(footprints_.c); }

  // Whether the centres are within 1,000 box sizes. Further apart, the gradients of GIoU and DIoU
  // would cancel to rounding errors.
  DP_HD bool is_near() const {
    const Vec3<float> size = a_.half + b_.half;
    return fabs(pair_.pose.x) + fabs(pair_.pose.y) + fabs(a_.z - b_.z) <
           1000 * (size.x + size.y + size.z);
  }

  DP_HD float intersection() const {
    return footprints_.intersection_area() * intersection_height(a_, b_);
  }
  DP_HD float union_size() const { return union_volume(a_, b_, intersection()); }
  DP_HD float iou_per_volume() const { return (1 + intersection() / union_size()) / union_size(); }

  // A coordinate's rounding error is proportional to its own magnitude plus this length. The first
  // term covers the error that remains in a compensated heading, and the second the error in the
  // angle between the boxes.
  DP_HD float error_length() const {
    const auto [a, b, l, w, x, y, c, s] = footprints_;
    return 0.08f * (fabs(x) + fabs(y)) + 1e-4f * (a + b + l + w);
  }

  DP_HD bool may_intersect() const {
    return footprints_.intersect(8 * kRoundoff *
                                 (footprints_.max_offset_x() + footprints_.max_offset_y()));
  }

  // The error of the intersection's area. An edge of the larger footprint moves by the error of its
  // coordinates, and that matters over at most the length of the smaller footprint.
  DP_HD float area_error() const {
    const Footprints<float>& f = footprints_;
    const float error =
        f.a * (f.max_offset_y() + error_length()) + f.b * (f.max_offset_x() + error_length());
    return may_intersect() ? 8 * kRoundoff * error : 0;
  }

  DP_HD float iou_error() const {
    return area_error() * intersection_height(a_, b_) * iou_per_volume() + 12 * kRoundoff;
  }

  // Whether rounding could decide if the boxes overlap. The gradient jumps there.
  DP_HD bool barely_touch() const {
    const float heights = a_.half.z + b_.half.z, depth = heights - fabs(a_.z - b_.z);
    const float margin = 4 * kRoundoff * heights;
    return may_intersect() & (depth >= -margin) &
           ((depth <= margin) | (footprints_.intersection_area() <= area_error()));
  }

  // The error in the lengths of a's edges inside b. The point where two edges cross moves by the
  // error in their distance divided by the sine of their angle. That has no limit where they
  // coincide.
  DP_HD float length_error() const {
    const auto [x, y, c, s, mirror] = pair_.pose;
    const float size = a_.half.x + a_.half.y, common = error_length() + size * lesser(c, s);
    const float error_x = 7 * kRoundoff * (fabs(x) * c + fabs(y) * s + common);
    const float error_y = 7 * kRoundoff * (fabs(x) * s + fabs(y) * c + common);
    const auto crossing = [](float middle, float rest, float tangent, float half, float half_length,
                             float error) {
      const float gap = lesser(fabs(-half - middle - rest), fabs(half - middle - rest));
      return gap <= half_length * fabs(tangent) * 1.0001f + 2 * error ? error * fabs(1 / tangent)
                                                                      : 0;
    };
    float slide = 0;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const auto [middle, rest, tangent, half_length] = pair_.side(k);
      slide += crossing(middle.x, rest.x, tangent.x, b_.half.x, half_length, error_x) +
               crossing(middle.y, rest.y, tangent.y, b_.half.y, half_length, error_y);
    }
    return may_intersect() ? slide + 8 * kRoundoff * size : 0;
  }

  // The size of the corners' coordinates in the frame of a.
  DP_HD Vec3<float> extent() const {
    const auto [x, y, c, s, mirror] = pair_.pose;
    return {a_.half.x + b_.half.x * c + b_.half.y * s + fabs(x) + error_length(),
            a_.half.y + b_.half.x * s + b_.half.y * c + fabs(y) + error_length(), 0};
  }

  // The relative error of the hull's area.
  DP_HD float hull_error() const {
    const Vec3<float> e = extent();
    return 16 * kRoundoff * e.x * e.y / pair_.hull().value;
  }

  // Whether rounding could decide which corners make the hull. The gradient jumps there.
  DP_HD bool hull_ties() const {
    const Vec3<float> e = extent() * (8 * kRoundoff);
    const float c = pair_.pose.c, s = pair_.pose.s;
    bool ties = false;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const float along = k % 2 ? e.y : e.x, across = k % 2 ? e.x : e.y;
      ties |= (fabs(pair_.beyond_at_a(k)) <= along) |
              (fabs(pair_.beyond_at_b(k)) <= along * c + across * s);
    }
    return ties;
  }

  // Whether rounding could decide which two corners lie furthest apart.
  DP_HD bool diameter_ties() const {
    const float least = pair_.diameter().value * (1 - 32 * kRoundoff);
    int count = (4 * dot2(a_.half, a_.half) >= least) + (4 * dot2(b_.half, b_.half) >= least);
    DP_UNROLL
    for (int i = 0; i < 16; ++i) count += dot2(pair_.chord(i), pair_.chord(i)) >= least;
    return count > 1;
  }

  const RotatedBox<float> a_, b_;
  const Pair<float> pair_;
  const Footprints<float> footprints_;
};

}  // namespace dp::boxes
