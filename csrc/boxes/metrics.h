// IoU, GIoU, DIoU and the intersection, with their analytic gradients, without branches.
//
// Each metric is differentiated only for its first box. Swapping the boxes gives the other
// gradient. A caller that reads only the value does not pay for the gradient, because the compiler
// removes it.
#pragma once

#include "boxes/iou.h"

namespace dp::boxes {

// As in dp_kernels/boxes.py. The last two are the size of the intersection.
enum class Metric { kIouBev, kIou3d, kGiou3d, kDiou3d, kAreaBev, kVolume3d };

DP_HD constexpr bool is_3d(Metric kind) {
  return kind != Metric::kIouBev && kind != Metric::kAreaBev;
}
DP_HD constexpr bool is_ratio(Metric kind) { return kind < Metric::kAreaBev; }

// A dual number: a value with its derivatives for the first box's centre (along the axes of the
// pair's `Pose`), for its size, and for its yaw.
template <typename T>
struct Dual {
  using V = Vec3<T>;

  T value;
  V d_center, d_size;
  T d_yaw;

  // The chain rule, for a `value` whose partial derivatives for a and b are given.
  static DP_HD Dual chain(T value, const Dual& a, T d_a, const Dual& b, T d_b) {
    return {value, a.d_center * d_a + b.d_center * d_b, a.d_size * d_a + b.d_size * d_b,
            a.d_yaw * d_a + b.d_yaw * d_b};
  }

  DP_HD Dual operator+(const Dual& o) const { return chain(value + o.value, *this, 1, o, 1); }
  DP_HD Dual operator-(const Dual& o) const { return chain(value - o.value, *this, 1, o, -1); }
  DP_HD Dual operator*(const Dual& o) const {
    return chain(value * o.value, *this, o.value, o, value);
  }
  DP_HD Dual operator/(const Dual& o) const {
    const T ratio = value / o.value, inverse = 1 / o.value;
    return chain(ratio, *this, inverse, o, -ratio * inverse);
  }

  // Backpropagates `grad`, the gradient for corner k of the first box, to that box's parameters.
  DP_HD void add_corner_gradient(int k, V corner, V grad) {
    d_center = d_center + grad;
    d_size.x += (k == 0 || k == 3 ? grad.x : -grad.x) / 2;
    d_size.y += (k < 2 ? grad.y : -grad.y) / 2;
    d_yaw += corner.x * grad.y - corner.y * grad.x;
  }
};

// A step function: 1 if x < limit, 0 if x > limit, and 1/2 if they are equal. The half gives two
// equal boxes a gradient of zero.
template <typename T>
DP_HD T step_below(T x, T limit) {
  return (x < limit ? T(.5) : 0) + (x <= limit ? T(.5) : 0);
}

template <typename T>
DP_HD T dot2(Vec3<T> a, Vec3<T> b) {
  return a.x * b.x + a.y * b.y;
}

// Two boxes in the frame of the first. Corners run counter-clockwise from the front left.
template <typename T>
struct Pair {
  using V = Vec3<T>;
  using Dual = boxes::Dual<T>;

  RotatedBox<T> a, b;
  Pose<T> pose;

  static DP_HD Pair of(const RotatedBox<T>& a, const RotatedBox<T>& b) {
    return {a, b, Pose<T>::of(b, a, a.heading.local(b.heading))};
  }

  // Returns `v` rotated counter-clockwise by k right angles.
  static DP_HD V rotate90(V v, int k) {
    return k % 2 ? (k == 1 ? V{-v.y, v.x, 0} : V{v.y, -v.x, 0}) : (k == 0 ? v : -v);
  }

  DP_HD V center() const { return {pose.x, pose.y, 0}; }
  DP_HD V forward() const { return {pose.c, pose.s, 0}; }
  static DP_HD V corner(V half, int k) {
    return {k == 0 || k == 3 ? half.x : -half.x, k < 2 ? half.y : -half.y, 0};
  }
  DP_HD V corner_a(int k) const { return corner(a.half, k); }
  DP_HD V corner_b(int k) const { return center() + corner(b.half, k).rotated(pose.c, pose.s); }

  // Edge k of box a in the axes of box b: the points middle + rest + t * tangent, for |t| <=
  // half_length.
  struct Side {
    V middle, rest, tangent;
    T half_length;
  };

  // Where two edges nearly coincide, their crossing depends on the small gap between them. So in
  // float32 `middle` is the exact position for concentric, parallel boxes, and `rest` is small.
  DP_HD Side side(int k) const {
    const V own = rotate90({k % 2 ? a.half.y : a.half.x, 0, 0}, k);
    const V tangent = rotate90({pose.s, pose.c, 0}, k);
    const T half_length = k % 2 ? a.half.x : a.half.y;
    if constexpr (sizeof(T) == 8) {
      return {(own - center()).rotated(pose.c, -pose.s), {}, tangent, half_length};
    } else {
      const bool along = pose.c >= pose.s;
      const T sine = lesser(pose.c, pose.s), versine = sine * sine / (1 + greater(pose.c, pose.s));
      const V rotated = own.rotated(along ? -versine : sine, along ? -sine : versine);
      const V middle{along ? own.x : own.y, along ? own.y : -own.x, 0};
      return {middle, rotated - center().rotated(pose.c, -pose.s), tangent, half_length};
    }
  }

  // The area of the intersection. Its derivative is the outward speed of a's edges, integrated over
  // their parts inside b.
  DP_HD Dual area() const {
    Dual area{intersection_area(a, b), {}, {}, 0};
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const V normal = rotate90({1, 0, 0}, k);
      const auto [middle, rest, tangent, half_length] = side(k);
      T from = -half_length, to = half_length;
      T share = clip(middle.x, rest.x, tangent.x, b.half.x, from, to);
      share *= clip(middle.y, rest.y, tangent.y, b.half.y, from, to);
      const T length = from < to ? share * (to - from) : 0;
      area.d_center = area.d_center + normal * length;
      (k % 2 ? area.d_size.y : area.d_size.x) += length / 2;
      area.d_yaw -= from < to ? length * (from + to) / 2 : 0;
    }
    return area;
  }

  // Narrows [from, to] to where |middle + rest + t * tangent| <= half. Returns the weight of that
  // part: 1, or for an edge parallel to the limits, 0 if it is outside them and 1/2 if it is on
  // one.
  static DP_HD T clip(T middle, T rest, T tangent, T half, T& from, T& to) {
    const T low = -half - middle - rest, high = half - middle - rest;
    const T inverse = 1 / tangent, first = low * inverse, second = high * inverse;
    const bool crosses = fabs(inverse) < T(HUGE_VAL);
    from = crosses ? greater(from, lesser(first, second)) : from;
    to = crosses ? lesser(to, greater(first, second)) : to;
    return crosses ? 1 : step_below(greater(low, -high), T(0));
  }

  // How far a's top (up = 1) or bottom (up = -1) sticks out beyond b's. For boxes on one ground
  // plane it is zero or nearly so, so float32 uses exact differences to get the sign right.
  DP_HD T overhang(T up) const {
    if constexpr (sizeof(T) == 8) {
      return a.half.z - (b.half.z + up * (b.z - a.z));
    } else {
      const auto taller = ExactDifference::of(a.half.z, b.half.z);
      const auto lower = ExactDifference::of(b.z, a.z);
      const T rounded = taller.rounded - up * lower.rounded;
      return rounded != 0 ? rounded : taller.residual - up * lower.residual;
    }
  }

  // The height of the intersection.
  DP_HD Dual height() const {
    const T top = step_below(overhang(1), T(0)), bottom = step_below(overhang(-1), T(0));
    return {intersection_height(a, b), {0, 0, top - bottom}, {0, 0, (top + bottom) / 2}, 0};
  }

  // The height of the enclosing prism, from the lower bottom to the higher top.
  DP_HD Dual enclosing_height() const {
    const Dual intersection = height();
    const T value = greater(a.half.z + b.half.z + fabs(a.z - b.z), 2 * greater(a.half.z, b.half.z));
    return {value, -intersection.d_center, {0, 0, 1 - intersection.d_size.z}, 0};
  }

  // How far b's outermost corner lies beyond a's, along the normal of edge k of a, or of b.
  DP_HD T beyond_at_a(int k) const {
    return dot2(corner_b((k + 3) % 4), rotate90({1, 0, 0}, k)) - (k % 2 ? a.half.y : a.half.x);
  }
  DP_HD T beyond_at_b(int k) const {
    const V normal = rotate90(forward(), k);
    return dot2(corner_b(k), normal) - dot2(corner_a(k), normal);
  }

  // The area of the footprints' convex hull.
  //
  // The normals of the eight edges divide all directions into arcs. Within an arc each box has one
  // outermost corner, and which of the two is further out changes at most once. So the hull is the
  // polygon through the outermost corners at both ends of each arc. If the two corners tie, any
  // point between them is on the hull.
  DP_HD Dual hull() const {
    T at_a[4], at_b[4];  // 1 where a is further out, along a's normals and along b's
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      at_a[k] = step_below(beyond_at_a(k), T(0));
      at_b[k] = step_below(beyond_at_b(k), T(0));
    }
    T a_outermost[16];
    V point[16];
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int k = i / 4, step = i % 4;
      a_outermost[i] = step == 0 ? at_a[k] : step == 3 ? at_a[(k + 1) % 4] : at_b[k];
      // Between parallel boxes the first arc is empty, and skipping it keeps ties symmetric.
      const V early = corner_b((k + 3) % 4), late = corner_b(k);
      const bool is_early = (step < 2) & (pose.s > 0);
      const V of_b{is_early ? early.x : late.x, is_early ? early.y : late.y, 0};
      point[i] = corner_a(k) * a_outermost[i] + of_b * (1 - a_outermost[i]);
    }
    Dual hull{0, {}, {}, 0};
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const V grad = rotate90(point[(i + 1) % 16] - point[(i + 15) % 16], 3) * T(0.5);
      hull.value += point[i].x * grad.x;
      hull.add_corner_gradient(i / 4, corner_a(i / 4), grad * a_outermost[i]);
    }
    // For boxes 1e16 sizes apart, the sum cancels to nothing. The hull always contains a trapezium
    // between the two centres, whose area is therefore a lower bound.
    const T width = lesser(a.half.x, a.half.y) + lesser(b.half.x, b.half.y);
    hull.value = greater(hull.value, width * greater(fabs(pose.x), fabs(pose.y)));
    return hull;
  }

  // The vector from corner i % 4 of b to corner i / 4 of a, for i below 16.
  DP_HD V chord(int i) const { return corner_a(i / 4) - corner_b(i % 4); }

  // The squared distance between the two corners of the footprints that lie furthest apart.
  DP_HD Dual diameter() const {
    const T own = 4 * dot2(a.half, a.half), other = 4 * dot2(b.half, b.half);
    T across[16], most = greater(own, other);
    DP_UNROLL
    for (int i = 0; i < 16; ++i) most = greater(most, across[i] = dot2(chord(i), chord(i)));
    // Pairs that tie share the gradient.
    T ties = own == most ? 1 : 0;
    Dual sum{0, {}, V{a.half.x, a.half.y, 0} * (4 * ties), 0};
    ties += other == most ? 1 : 0;
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const T tie = across[i] == most ? 1 : 0;
      sum.add_corner_gradient(i / 4, corner_a(i / 4), chord(i) * (2 * tie));
      ties += tie;
    }
    return {most, sum.d_center * (1 / ties), sum.d_size * (1 / ties), sum.d_yaw / ties};
  }
};

// The value of a metric, and its gradient for the first box's [x, y, z, dx, dy, dz, yaw].
template <typename T>
struct ValueAndGradient {
  T value, gradient[7];

  // Returns gradient * weight, except that a zero gradient stays zero under an infinite weight. The
  // logarithm of an IoU of 0 gives such a weight.
  static DP_HD T weighted(T gradient, T weight) { return gradient == 0 ? 0 : gradient * weight; }
};

template <Metric kind, typename T>
DP_HD ValueAndGradient<T> compute_metric(const RotatedBox<T>& a, const RotatedBox<T>& b) {
  using V = Vec3<T>;
  using Dual = boxes::Dual<T>;
  const auto pair = Pair<T>::of(a, b);
  const Dual product = pair.area() * pair.height();
  const T overlaps = product.value > 0 ? 1 : 0;  // boxes that only touch have no gradient
  const Dual intersection = {product.value, product.d_center * overlaps, product.d_size * overlaps,
                             product.d_yaw * overlaps};
  const V faces{4 * a.half.y * a.half.z, 4 * a.half.x * a.half.z, a.area()};
  const Dual union_size{union_volume(a, b, intersection.value), -intersection.d_center,
                        faces - intersection.d_size, -intersection.d_yaw};

  Dual result = is_ratio(kind) ? intersection / union_size : intersection;
  if constexpr (kind == Metric::kGiou3d) {
    const Dual filled = union_size / (pair.hull() * pair.enclosing_height());
    result = Dual::chain(result.value - (1 - lesser(filled.value, T(1))), result, 1, filled, 1);
  } else if constexpr (kind == Metric::kDiou3d) {
    const V offset{pair.pose.x, pair.pose.y, b.z - a.z};
    const Dual distance{offset.dot(offset), offset * T(-2), {}, 0},
        enclosing_height = pair.enclosing_height();
    result = result - distance / (pair.diameter() + enclosing_height * enclosing_height);
  }

  constexpr T lowest = kind == Metric::kGiou3d || kind == Metric::kDiou3d ? -1 : 0;
  const bool valid = (a.half.x > 0) & (b.half.x > 0) & (result.value >= lowest);
  const bool has_z_gradient = valid & is_3d(kind);
  const V d_center = V{result.d_center.x, result.d_center.y * pair.pose.mirror, 0}.rotated(
      a.heading.c, a.heading.s);
  return {valid ? result.value : lowest,
          {valid ? d_center.x : 0, valid ? d_center.y : 0, has_z_gradient ? result.d_center.z : 0,
           valid ? result.d_size.x : 0, valid ? result.d_size.y : 0,
           has_z_gradient ? result.d_size.z : 0, valid ? result.d_yaw * pair.pose.mirror : 0}};
}

}  // namespace dp::boxes
