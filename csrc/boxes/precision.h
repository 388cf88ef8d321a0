// Which pairs float32 measures precisely enough. The GPU computes the others again in float64.
//
// A value may be off by kFloatError. A gradient may be off by kFloatError times its scale: 1 / W
// for x, y, dx and dy, 1 / H for z and dz, and L / W for the yaw. W and H are the larger width and
// the larger height of the two boxes, and L is the length of the box that is differentiated.
//
// The bounds are first-order estimates. Their factors were set by a random search with hill
// climbing against float64, with and without fused multiply-adds, so that the worst error found has
// a margin.
#pragma once

#include "boxes/measures.h"

namespace dp::boxes {

constexpr float kFloatError = 1e-5f;

// Between two boxes for which this holds, `plain_iou` is within kFloatError.
//
// Uncompensated rounding moves an edge in proportion to the boxes' length, and the IoU feels that
// in proportion to their width, so the error grows with the aspect ratio.
DP_HD bool is_compact(const Solid<float>& box) {
  const float length = greater(box.half.x, box.half.y), width = lesser(box.half.x, box.half.y);
  return length <= 8 * width && fabs(box.heading.c) >= 0;  // it is NaN if the box is out of range
}

// The IoU with the fewest instructions.
DP_HD float plain_iou(const Solid<float>& a, const Solid<float>& b) {
  using Plain = Solid<float, Heading<float>>;
  return iou(Plain{a.disc, a.z, a.half, {a.heading.c, a.heading.s}},
             Plain{b.disc, b.z, b.half, {b.heading.c, b.heading.s}});
}

// This repeats parts of `iou` and `measure`, and the compiler merges them when it inlines both.
class FloatPrecision {
 public:
  DP_HD FloatPrecision(const Solid<float>& a, const Solid<float>& b)
      : a_(a), b_(b), pair_(Pair<float>::of(a, b)), footprints_(Footprints<float>::of(a, b)) {}

  // Whether `iou` is within kFloatError.
  DP_HD bool suits_iou() const { return in_range() & (iou_error() <= kFloatError); }

  // Whether the value is within kFloatError. Besides, an IoU must be zero only where its gradient
  // is, and a GIoU or DIoU must fall short of the IoU by more than the usual rounding error.
  template <Measure kind>
  DP_HD bool suits_value(float value) const {
    if (a_.is_empty() | b_.is_empty()) return true;
    if constexpr (kind == Measure::kGiou3d || kind == Measure::kDiou3d) {
      const float error = value_error<kind>();
      return in_range() & is_near() & (error <= kFloatError) &
             (shared() / united() - value > 1e-6f);
    } else {
      return suits_iou() & !grazes();
    }
  }

  template <Measure kind>
  DP_HD bool suits_gradient() const {
    if (a_.is_empty() | b_.is_empty()) return true;
    bool suits = in_range() & !grazes() & (gradient_error<kind>() <= kFloatError);
    if constexpr (kind == Measure::kGiou3d) suits &= is_near() & !hull_ties();
    if constexpr (kind == Measure::kDiou3d) suits &= is_near() & !diameter_ties();
    return suits;
  }

  template <Measure kind>
  DP_HD float value_error() const {
    if constexpr (kind == Measure::kGiou3d) {
      const float filled = united() / (pair_.hull().value * pair_.span().value);
      return iou_error() + hull_error() * filled + 8 * kUnit;
    }
    if constexpr (kind == Measure::kDiou3d) return iou_error() + 16 * kUnit;
    return iou_error();
  }

  // The error as a share of the gradient's scale.
  template <Measure kind>
  DP_HD float gradient_error() const {
    const float width = 2 * greater(lesser(a_.half.x, a_.half.y), lesser(b_.half.x, b_.half.y));
    const float height = 2 * greater(a_.half.z, b_.half.z);
    float error = (2 * area_error() + length_error() * width) * height * iou_per_volume();
    if constexpr (kind == Measure::kGiou3d) {
      const float length =
          2 * greater(greater(a_.half.x, a_.half.y), greater(b_.half.x, b_.half.y));
      error += hull_error() * (length * width / pair_.hull().value);
    }
    return error + 24 * kUnit;
  }

 private:
  static constexpr float kUnit = 0x1p-24f;  // the relative error of one rounding

  DP_HD bool in_range() const { return footprints_.c >= 0; }  // or else it is NaN

  // Further apart, the gradients of GIoU and DIoU would cancel to rounding errors.
  DP_HD bool is_near() const {
    const Vec3<float> size = a_.half + b_.half;
    return fabs(pair_.pose.x) + fabs(pair_.pose.y) + fabs(a_.z - b_.z) <
           1000 * (size.x + size.y + size.z);
  }

  DP_HD float shared() const { return footprints_.shared_area() * shared_height(a_, b_); }
  DP_HD float united() const { return united_volume(a_, b_, shared()); }
  DP_HD float iou_per_volume() const { return (1 + shared() / united()) / united(); }

  // A coordinate's error is in proportion to its own size plus this. The first term is for the
  // error that is left in a compensated heading, and the second for that in the angle between the
  // boxes.
  DP_HD float drift() const {
    const auto [a, b, l, w, x, y, c, s] = footprints_;
    return 0.08f * (fabs(x) + fabs(y)) + 1e-4f * (a + b + l + w);
  }

  DP_HD bool may_meet() const {
    return footprints_.meet(8 * kUnit * (footprints_.reach_x() + footprints_.reach_y()));
  }

  // An edge of the larger footprint moves by its coordinates' error, along at most the smaller.
  DP_HD float area_error() const {
    const Footprints<float>& f = footprints_;
    const float error = f.a * (f.reach_y() + drift()) + f.b * (f.reach_x() + drift());
    return may_meet() ? 8 * kUnit * error : 0;
  }

  DP_HD float iou_error() const {
    return area_error() * shared_height(a_, b_) * iou_per_volume() + 12 * kUnit;
  }

  // Whether rounding could decide if the boxes overlap. The gradient jumps there.
  DP_HD bool grazes() const {
    const float reach = a_.half.z + b_.half.z, depth = reach - fabs(a_.z - b_.z);
    const float margin = 4 * kUnit * reach;
    return may_meet() & (depth >= -margin) &
           ((depth <= margin) | (footprints_.shared_area() <= area_error()));
  }

  // The error in the lengths of a's edges inside b. A crossing slides by the error in the gap
  // between two edges over the sine of their angle, so without limit where edges coincide.
  DP_HD float length_error() const {
    const auto [x, y, c, s, mirror] = pair_.pose;
    const float size = a_.half.x + a_.half.y, common = drift() + size * lesser(c, s);
    const float blur_x = 7 * kUnit * (fabs(x) * c + fabs(y) * s + common);
    const float blur_y = 7 * kUnit * (fabs(x) * s + fabs(y) * c + common);
    const auto crossing = [](float middle, float rest, float tangent, float half, float reach,
                             float blur) {
      const float gap = lesser(fabs(-half - middle - rest), fabs(half - middle - rest));
      return gap <= reach * fabs(tangent) * 1.0001f + 2 * blur ? blur * fabs(1 / tangent) : 0;
    };
    float slide = 0;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const auto [middle, rest, tangent, reach] = pair_.side(k);
      slide += crossing(middle.x, rest.x, tangent.x, b_.half.x, reach, blur_x) +
               crossing(middle.y, rest.y, tangent.y, b_.half.y, reach, blur_y);
    }
    return may_meet() ? slide + 8 * kUnit * size : 0;
  }

  // The size of the corners' coordinates in the frame of a.
  DP_HD Vec3<float> extent() const {
    const auto [x, y, c, s, mirror] = pair_.pose;
    return {a_.half.x + b_.half.x * c + b_.half.y * s + fabs(x) + drift(),
            a_.half.y + b_.half.x * s + b_.half.y * c + fabs(y) + drift(), 0};
  }

  // The relative error of the hull's area.
  DP_HD float hull_error() const {
    const Vec3<float> e = extent();
    return 16 * kUnit * e.x * e.y / pair_.hull().value;
  }

  // Whether rounding could decide which corners make the hull. The gradient jumps there.
  DP_HD bool hull_ties() const {
    const Vec3<float> e = extent() * (8 * kUnit);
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

  // The same for the corners that lie furthest apart.
  DP_HD bool diameter_ties() const {
    const float least = pair_.diameter().value * (1 - 32 * kUnit);
    int count = (4 * dot2(a_.half, a_.half) >= least) + (4 * dot2(b_.half, b_.half) >= least);
    DP_UNROLL
    for (int i = 0; i < 16; ++i) count += dot2(pair_.chord(i), pair_.chord(i)) >= least;
    return count > 1;
  }

  const Solid<float> a_, b_;
  const Pair<float> pair_;
  const Footprints<float> footprints_;
};

}  // namespace dp::boxes
