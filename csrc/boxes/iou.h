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

template <typename T>
DP_HD Solid<T> either(bool first, const Solid<T>& a, const Solid<T>& b) {
  Solid<T> chosen = a;  // field by field, which compiles to vector blends
  chosen.disc.x = first ? a.disc.x : b.disc.x;
  chosen.disc.y = first ? a.disc.y : b.disc.y;
  chosen.half.x = first ? a.half.x : b.half.x;
  chosen.half.y = first ? a.half.y : b.half.y;
  chosen.c = first ? a.c : b.c;
  chosen.s = first ? a.s : b.s;
  return chosen;
}

template <typename T>
DP_HD T shared_area(const Solid<T>& first, const Solid<T>& second) {
  const bool in_order = first.area() <= second.area();
  const Solid<T> small = either(in_order, first, second), large = either(in_order, second, first);
  const Pose<T> pose = Pose<T>::of(large, small);
  const T a = small.half.x, b = small.half.y, l = large.half.x, w = large.half.y;
  const T x = pose.x, y = pose.y, c = pose.c, s = pose.s, per_c = 1 / c, per_s = 1 / s;

  const Edge<T> along{c, s, per_c, per_s, l}, across{s, c, per_s, per_c, w};  // across: x negated
  const T sides = along.integral(x + w * s, y - w * c, a, b) -                //
                  along.integral(x - w * s, y + w * c, a, b);
  const T ends = across.integral(l * c - x, y - l * s, a, b) -  //
                 across.integral(-l * c - x, y + l * s, a, b);

  // A separating axis makes the answer exactly zero, which the sum would only approach.
  const bool meet = (fabs(x) < a + l * c + w * s) & (fabs(y) < b + l * s + w * c) &
                    (fabs(x * c + y * s) < l + a * c + b * s) &
                    (fabs(y * c - x * s) < w + a * s + b * c);
  return meet ? bound(sides + ends, T(0), small.area()) : 0;
}

template <typename T>
DP_HD T shared_height(const Solid<T>& a, const Solid<T>& b) {
  return bound(a.half.z + b.half.z - fabs(a.z - b.z), T(0), 2 * lesser(a.half.z, b.half.z));
}

// Summed so that it is exact when one box holds the other.
template <typename T>
DP_HD T united_volume(const Solid<T>& a, const Solid<T>& b, T shared) {
  return greater(a.volume(), b.volume()) + (lesser(a.volume(), b.volume()) - shared);
}

template <typename T>
DP_HD T iou(const Solid<T>& a, const Solid<T>& b) {
  const T shared = shared_area(a, b) * shared_height(a, b);
  return bound(shared / united_volume(a, b, shared), T(0), T(1));
}

// Whether float32 gives this box's IoU with any other such box to within kFloatError.
//
// Rounding moves an edge in proportion to the boxes' length, and the IoU feels that in proportion
// to their width, so the error grows with the aspect ratio. The sizes keep volumes in range.
constexpr float kFloatError = 1e-5f;

DP_HD bool suits_float(const Solid<float>& box) {
  const float length = greater(box.half.x, box.half.y), width = lesser(box.half.x, box.half.y);
  return length <= 8 * width && lesser(width, box.half.z) > 1e-9f &&
         greater(length, box.half.z) < 1e9f;
}

}  // namespace dp::boxes
