// The IoU of two rotated boxes, without polygons, branches or epsilons.
//
// In the frame of the smaller box, the rectangle |x| <= a, |y| <= b, Green's theorem gives the
// shared area as the integral of clamp(x, -a, a) d clamp(y, -b, b) around the larger box. The
// integrand is continuous, so edges that coincide or nearly do are no special case.
#pragma once

#include "boxes/rotated_box.h"

namespace dp::boxes {

// An edge of a footprint: the points (x, y) + t (c, s) for |t| <= half_length. The direction (c, s)
// has no negative component, and inv_c and inv_s are its reciprocals.
template <typename T>
struct Edge {
  T c, s, inv_c, inv_s, half_length;

  // Returns this edge's part of the integral, for the midpoint (x, y). A zero c or s makes the
  // crossings infinite or NaN, and `clamp_nan_to_low` moves those to an end of the edge.
  DP_HD T integral(T x, T y, T a, T b) const {
    const T enters = clamp_nan_to_low((-b - y) * inv_s, -half_length, half_length);
    const T leaves = clamp_nan_to_low((b - y) * inv_s, -half_length, half_length);
    const T from = clamp_nan_to_low((-a - x) * inv_c, enters, leaves);
    const T to = clamp_nan_to_low((a - x) * inv_c, enters, leaves);
    const T beside = (leaves - to) - (from - enters);
    return s * (a * beside + (to - from) * (x + c * T(0.5) * (from + to)));
  }
};

// Returns the footprint of `a` if `first` is true, and otherwise that of `b`.
template <typename T, typename H>
DP_HD RotatedBox<T, H> select_footprint(bool first, const RotatedBox<T, H>& a,
                                        const RotatedBox<T, H>& b) {
  RotatedBox<T, H> chosen = a;  // field by field, which compiles to vector blends
  chosen.circle.x = first ? a.circle.x : b.circle.x;
  chosen.circle.y = first ? a.circle.y : b.circle.y;
  chosen.half.x = first ? a.half.x : b.half.x;
  chosen.half.y = first ? a.half.y : b.half.y;
  chosen.heading.c = first ? a.heading.c : b.heading.c;
  chosen.heading.s = first ? a.heading.s : b.heading.s;
  if constexpr (sizeof(T) == 4) chosen.heading = first ? a.heading : b.heading;
  return chosen;
}

// The footprints of two boxes, in the frame of the one with the smaller area.
template <typename T>
struct Footprints {
  T a, b, l, w;  // half the side lengths of the smaller (a, b) and of the larger (l, w)
  T x, y, c, s;  // the centre of the larger, and the cosine and sine of its heading

  template <typename H>
  static DP_HD Footprints of(const RotatedBox<T, H>& first, const RotatedBox<T, H>& second) {
    const bool in_order = first.area() <= second.area();
    const RotatedBox<T, H> small = select_footprint(in_order, first, second),
                           large = select_footprint(in_order, second, first);
    const Vec3<T> turn = first.heading.local(second.heading);
    const Pose<T> pose = Pose<T>::of(large, small, {turn.x, in_order ? turn.y : -turn.y, 0});
    return {small.half.x, small.half.y, large.half.x, large.half.y, pose.x, pose.y, pose.c, pose.s};
  }

  // The largest distance between the centres, along x or y, at which the footprints intersect.
  DP_HD T max_offset_x() const { return a + l * c + w * s; }
  DP_HD T max_offset_y() const { return b + l * s + w * c; }

  // The separating axis test: true if no axis separates the footprints by `margin` or more.
  DP_HD bool intersect(T margin = 0) const {
    return (fabs(x) - margin < max_offset_x()) & (fabs(y) - margin < max_offset_y()) &
           (fabs(x * c + y * s) - margin < l + a * c + b * s) &
           (fabs(y * c - x * s) - margin < w + a * s + b * c);
  }

  DP_HD T intersection_area() const {
    const T inv_c = 1 / c, inv_s = 1 / s;
    const Edge<T> along{c, s, inv_c, inv_s, l}, across{s, c, inv_s, inv_c, w};  // across: x negated
    const T sides = along.integral(x + w * s, y - w * c, a, b) -                //
                    along.integral(x - w * s, y + w * c, a, b);
    const T ends = across.integral(l * c - x, y - l * s, a, b) -  //
                   across.integral(-l * c - x, y + l * s, a, b);
    // A separating axis makes the answer exactly zero, which the sum would only approach.
    return intersect() ? clamp_nan_to_low(sides + ends, T(0), 4 * a * b) : 0;
  }
};

template <typename T, typename H>
DP_HD T intersection_area(const RotatedBox<T, H>& a, const RotatedBox<T, H>& b) {
  return Footprints<T>::of(a, b).intersection_area();
}

template <typename T, typename H>
DP_HD T intersection_height(const RotatedBox<T, H>& a, const RotatedBox<T, H>& b) {
  return clamp_nan_to_low(a.half.z + b.half.z - fabs(a.z - b.z), T(0),
                          2 * lesser(a.half.z, b.half.z));
}

// The volume of the union. The order of the sum makes it exact when one box contains the other.
template <typename T, typename H>
DP_HD T union_volume(const RotatedBox<T, H>& a, const RotatedBox<T, H>& b, T intersection) {
  return greater(a.volume(), b.volume()) + (lesser(a.volume(), b.volume()) - intersection);
}

template <typename T, typename H>
DP_HD T iou(const RotatedBox<T, H>& a, const RotatedBox<T, H>& b) {
  const T intersection = intersection_area(a, b) * intersection_height(a, b);
  return clamp_nan_to_low(intersection / union_volume(a, b, intersection), T(0), T(1));
}

// The IoU if `kIsRatio`, and otherwise the volume of the intersection.
template <bool kIsRatio, typename T, typename H>
DP_HD T overlap(const RotatedBox<T, H>& a, const RotatedBox<T, H>& b) {
  if constexpr (kIsRatio) {
    return iou(a, b);
  } else {
    return intersection_area(a, b) * intersection_height(a, b);
  }
}

}  // namespace dp::boxes
