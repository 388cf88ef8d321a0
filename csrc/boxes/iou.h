// The IoU of two rotated boxes, without polygons, branches or epsilons.
//
// In the frame of the smaller box, the rectangle |x| <= a, |y| <= b, Green's theorem gives the
// shared area as the integral of clamp(x, -a, a) d clamp(y, -b, b) around the larger box. The
// integrand is continuous, so edges that coincide or nearly do are no special case.
#pragma once

#include "boxes/solid.h"

namespace dp::boxes {

// The points (x, y) + t (c, s) for |t| <= reach, where c and s are not negative.
template <typename T>
struct Edge {
  T c, s, per_c, per_s, reach;

  // A zero c or s makes the crossings infinite or NaN, and `bound` moves those to an end.
  DP_HD T integral(T x, T y, T a, T b) const {
    const T enters = bound((-b - y) * per_s, -reach, reach);
    const T leaves = bound((b - y) * per_s, -reach, reach);
    const T from = bound((-a - x) * per_c, enters, leaves);
    const T to = bound((a - x) * per_c, enters, leaves);
    const T beside = (leaves - to) - (from - enters);
    return s * (a * beside + (to - from) * (x + c * T(0.5) * (from + to)));
  }
};

template <typename T, typename H>
DP_HD Solid<T, H> either(bool first, const Solid<T, H>& a, const Solid<T, H>& b) {
  Solid<T, H> chosen = a;  // field by field, which compiles to vector blends
  chosen.disc.x = first ? a.disc.x : b.disc.x;
  chosen.disc.y = first ? a.disc.y : b.disc.y;
  chosen.half.x = first ? a.half.x : b.half.x;
  chosen.half.y = first ? a.half.y : b.half.y;
  chosen.heading.c = first ? a.heading.c : b.heading.c;
  chosen.heading.s = first ? a.heading.s : b.heading.s;
  if constexpr (sizeof(T) == 4) chosen.heading = first ? a.heading : b.heading;
  return chosen;
}

// Two footprints in the frame of the smaller.
template <typename T>
struct Footprints {
  T a, b, l, w;  // half the sides of the smaller and of the larger
  T x, y, c, s;  // the pose of the larger

  template <typename H>
  static DP_HD Footprints of(const Solid<T, H>& first, const Solid<T, H>& second) {
    const bool in_order = first.area() <= second.area();
    const Solid<T, H> small = either(in_order, first, second),
                      large = either(in_order, second, first);
    const Vec3<T> turn = first.heading.local(second.heading);
    const Pose<T> pose = Pose<T>::of(large, small, {turn.x, in_order ? turn.y : -turn.y, 0});
    return {small.half.x, small.half.y, large.half.x, large.half.y, pose.x, pose.y, pose.c, pose.s};
  }

  // How far apart the centres can be along each axis while the footprints meet.
  DP_HD T reach_x() const { return a + l * c + w * s; }
  DP_HD T reach_y() const { return b + l * s + w * c; }

  // Whether no axis separates the footprints by `margin` or more.
  DP_HD bool meet(T margin = 0) const {
    return (fabs(x) - margin < reach_x()) & (fabs(y) - margin < reach_y()) &
           (fabs(x * c + y * s) - margin < l + a * c + b * s) &
           (fabs(y * c - x * s) - margin < w + a * s + b * c);
  }

  DP_HD T shared_area() const {
    const T per_c = 1 / c, per_s = 1 / s;
    const Edge<T> along{c, s, per_c, per_s, l}, across{s, c, per_s, per_c, w};  // across: x negated
    const T sides = along.integral(x + w * s, y - w * c, a, b) -                //
                    along.integral(x - w * s, y + w * c, a, b);
    const T ends = across.integral(l * c - x, y - l * s, a, b) -  //
                   across.integral(-l * c - x, y + l * s, a, b);
    // A separating axis makes the answer exactly zero, which the sum would only approach.
    return meet() ? bound(sides + ends, T(0), 4 * a * b) : 0;
  }
};

template <typename T, typename H>
DP_HD T shared_area(const Solid<T, H>& a, const Solid<T, H>& b) {
  return Footprints<T>::of(a, b).shared_area();
}

template <typename T, typename H>
DP_HD T shared_height(const Solid<T, H>& a, const Solid<T, H>& b) {
  return bound(a.half.z + b.half.z - fabs(a.z - b.z), T(0), 2 * lesser(a.half.z, b.half.z));
}

// Summed so that it is exact when one box holds the other.
template <typename T, typename H>
DP_HD T united_volume(const Solid<T, H>& a, const Solid<T, H>& b, T shared) {
  return greater(a.volume(), b.volume()) + (lesser(a.volume(), b.volume()) - shared);
}

template <typename T, typename H>
DP_HD T iou(const Solid<T, H>& a, const Solid<T, H>& b) {
  const T shared = shared_area(a, b) * shared_height(a, b);
  return bound(shared / united_volume(a, b, shared), T(0), T(1));
}

}  // namespace dp::boxes
