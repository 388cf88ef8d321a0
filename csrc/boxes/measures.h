// IoU, GIoU and DIoU with their analytic gradients, without branches.
//
// Each is differentiated for its first box alone: swapping the boxes gives the other gradient. A
// caller that reads only the value pays only for it, since the compiler drops the rest.
#pragma once

#include "boxes/iou.h"

namespace dp::boxes {

enum class Measure { kIouBev, kIou3d, kGiou3d, kDiou3d };  // as in dp_kernels/boxes.py

// A quantity, and its derivatives for the first box: for moving along the axes in which `Pose`
// sees the second, for growing, and for turning.
template <typename T>
struct Dual {
  using V = Vec3<T>;

  T value;
  V move, grow;
  T turn;

  static DP_HD Dual chain(T value, const Dual& a, T per_a, const Dual& b, T per_b) {
    return {value, a.move * per_a + b.move * per_b, a.grow * per_a + b.grow * per_b,
            a.turn * per_a + b.turn * per_b};
  }

  DP_HD Dual operator+(const Dual& o) const { return chain(value + o.value, *this, 1, o, 1); }
  DP_HD Dual operator-(const Dual& o) const { return chain(value - o.value, *this, 1, o, -1); }
  DP_HD Dual operator*(const Dual& o) const {
    return chain(value * o.value, *this, o.value, o, value);
  }
  DP_HD Dual operator/(const Dual& o) const {
    const T ratio = value / o.value, per = 1 / o.value;
    return chain(ratio, *this, per, o, -ratio * per);
  }

  // Adds the effect of `force`, the derivative for the position of corner k of the first box.
  DP_HD void pull(int k, V corner, V force) {
    move = move + force;
    grow.x += (k == 0 || k == 3 ? force.x : -force.x) / 2;
    grow.y += (k < 2 ? force.y : -force.y) / 2;
    turn += corner.x * force.y - corner.y * force.x;
  }
};

// 1 below the limit and 0 above it. Counting a half on it gives equal boxes a zero gradient.
template <typename T>
DP_HD T below(T x, T limit) {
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

  Solid<T> a, b;
  Pose<T> pose;

  static DP_HD Pair of(const Solid<T>& a, const Solid<T>& b) {
    return {a, b, Pose<T>::of(b, a, a.heading.local(b.heading))};
  }

  // Turned counter-clockwise by k right angles.
  static DP_HD V quarter(V v, int k) {
    return k % 2 ? (k == 1 ? V{-v.y, v.x, 0} : V{v.y, -v.x, 0}) : (k == 0 ? v : -v);
  }

  DP_HD V center() const { return {pose.x, pose.y, 0}; }
  DP_HD V forward() const { return {pose.c, pose.s, 0}; }
  static DP_HD V corner(V half, int k) {
    return {k == 0 || k == 3 ? half.x : -half.x, k < 2 ? half.y : -half.y, 0};
  }
  DP_HD V corner_a(int k) const { return corner(a.half, k); }
  DP_HD V corner_b(int k) const { return center() + corner(b.half, k).turned(pose.c, pose.s); }

  // Edge k of a in the axes of b: the points middle + rest + t * tangent, for |t| <= reach.
  struct Side {
    V middle, rest, tangent;
    T reach;
  };

  // Where two edges nearly coincide, their crossing depends on the small gap between them. So in
  // float32 `middle` is the exact position for concentric, parallel boxes, and `rest` is small.
  DP_HD Side side(int k) const {
    const V own = quarter({k % 2 ? a.half.y : a.half.x, 0, 0}, k);
    const V tangent = quarter({pose.s, pose.c, 0}, k);
    const T reach = k % 2 ? a.half.x : a.half.y;
    if constexpr (sizeof(T) == 8) {
      return {(own - center()).turned(pose.c, -pose.s), {}, tangent, reach};
    } else {
      const bool along = pose.c >= pose.s;
      const T sine = lesser(pose.c, pose.s), versine = sine * sine / (1 + greater(pose.c, pose.s));
      const V turned = own.turned(along ? -versine : sine, along ? -sine : versine);
      const V middle{along ? own.x : own.y, along ? own.y : -own.x, 0};
      return {middle, turned - center().turned(pose.c, -pose.s), tangent, reach};
    }
  }

  // The area changes by the outward speed of a's edges, integrated over their parts inside b.
  DP_HD Dual area() const {
    Dual area{shared_area(a, b), {}, {}, 0};
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const V normal = quarter({1, 0, 0}, k);
      const auto [middle, rest, tangent, reach] = side(k);
      T from = -reach, to = reach;
      T share = clip(middle.x, rest.x, tangent.x, b.half.x, from, to);
      share *= clip(middle.y, rest.y, tangent.y, b.half.y, from, to);
      const T length = from < to ? share * (to - from) : 0;
      area.move = area.move + normal * length;
      (k % 2 ? area.grow.y : area.grow.x) += length / 2;
      area.turn -= from < to ? length * (from + to) / 2 : 0;
    }
    return area;
  }

  // Narrows [from, to] to where |middle + rest + t * tangent| <= half. Returns that part's weight.
  static DP_HD T clip(T middle, T rest, T tangent, T half, T& from, T& to) {
    const T low = -half - middle - rest, high = half - middle - rest;
    const T per = 1 / tangent, first = low * per, second = high * per;
    const bool crosses = fabs(per) < T(HUGE_VAL);
    from = crosses ? greater(from, lesser(first, second)) : from;
    to = crosses ? lesser(to, greater(first, second)) : to;
    return crosses ? 1 : below(greater(low, -high), T(0));
  }

  // How far a's top (up = 1) or bottom (up = -1) sticks out beyond b's. Boxes on one ground plane
  // tie or nearly do, so float32 takes care to get the sign right.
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

  DP_HD Dual height() const {
    const T top = below(overhang(1), T(0)), bottom = below(overhang(-1), T(0));
    return {shared_height(a, b), {0, 0, top - bottom}, {0, 0, (top + bottom) / 2}, 0};
  }

  // From the lower bottom to the higher top.
  DP_HD Dual span() const {
    const Dual shared = height();
    const T value = greater(a.half.z + b.half.z + fabs(a.z - b.z), 2 * greater(a.half.z, b.half.z));
    return {value, -shared.move, {0, 0, 1 - shared.grow.z}, 0};
  }

  // How far b's outermost corner lies beyond a's, along a's normal k and along b's.
  DP_HD T beyond_at_a(int k) const {
    return dot2(corner_b((k + 3) % 4), quarter({1, 0, 0}, k)) - (k % 2 ? a.half.y : a.half.x);
  }
  DP_HD T beyond_at_b(int k) const {
    const V normal = quarter(forward(), k);
    return dot2(corner_b(k), normal) - dot2(corner_a(k), normal);
  }

  // The area of the footprints' convex hull.
  //
  // The edges' eight normals cut the directions into arcs. Within an arc each box has one outermost
  // corner, and the lead passes between them at most once. So the hull is the polygon through the
  // leaders at both ends of each arc. At a tie, any point between the two is on the hull.
  DP_HD Dual hull() const {
    T at_a[4], at_b[4];  // whether a leads, at its own normals and at b's
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      at_a[k] = below(beyond_at_a(k), T(0));
      at_b[k] = below(beyond_at_b(k), T(0));
    }
    T lead[16];
    V point[16];
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int k = i / 4, step = i % 4;
      lead[i] = step == 0 ? at_a[k] : step == 3 ? at_a[(k + 1) % 4] : at_b[k];
      // Between parallel boxes the first arc is empty, and skipping it keeps ties symmetric.
      const V early = corner_b((k + 3) % 4), late = corner_b(k);
      const bool is_early = (step < 2) & (pose.s > 0);
      const V rival{is_early ? early.x : late.x, is_early ? early.y : late.y, 0};
      point[i] = corner_a(k) * lead[i] + rival * (1 - lead[i]);
    }
    Dual hull{0, {}, {}, 0};
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const V force = quarter(point[(i + 1) % 16] - point[(i + 15) % 16], 3) * T(0.5);
      hull.value += point[i].x * force.x;
      hull.pull(i / 4, corner_a(i / 4), force * lead[i]);
    }
    // The sum cancels for boxes 1e16 sizes apart, but the hull holds a trapezium between centres.
    const T width = lesser(a.half.x, a.half.y) + lesser(b.half.x, b.half.y);
    hull.value = greater(hull.value, width * greater(fabs(pose.x), fabs(pose.y)));
    return hull;
  }

  // From a corner of b to a corner of a, for i below 16.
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
      sum.pull(i / 4, corner_a(i / 4), chord(i) * (2 * tie));
      ties += tie;
    }
    return {most, sum.move * (1 / ties), sum.grow * (1 / ties), sum.turn / ties};
  }
};

// A measure, and its gradient for the first box's [x, y, z, dx, dy, dz, yaw].
template <typename T>
struct Measured {
  T value, gradient[7];

  // Zero stays zero under an infinite weight, such as the logarithm of an IoU of 0 gives.
  static DP_HD T weighted(T gradient, T weight) { return gradient == 0 ? 0 : gradient * weight; }
};

template <Measure kind, typename T>
DP_HD Measured<T> measure(const Solid<T>& a, const Solid<T>& b) {
  using V = Vec3<T>;
  using Dual = boxes::Dual<T>;
  const auto pair = Pair<T>::of(a, b);
  const Dual product = pair.area() * pair.height();
  const T meets = product.value > 0 ? 1 : 0;  // mere contact has no gradient
  const Dual shared = {product.value, product.move * meets, product.grow * meets,
                       product.turn * meets};
  const V faces{4 * a.half.y * a.half.z, 4 * a.half.x * a.half.z, a.area()};
  const Dual united{united_volume(a, b, shared.value), -shared.move, faces - shared.grow,
                    -shared.turn};

  Dual result = shared / united;
  if constexpr (kind == Measure::kGiou3d) {
    const Dual filled = united / (pair.hull() * pair.span());
    result = Dual::chain(result.value - (1 - lesser(filled.value, T(1))), result, 1, filled, 1);
  } else if constexpr (kind == Measure::kDiou3d) {
    const V offset{pair.pose.x, pair.pose.y, b.z - a.z};
    const Dual distance{offset.dot(offset), offset * T(-2), {}, 0}, span = pair.span();
    result = result - distance / (pair.diameter() + span * span);
  }

  constexpr T lowest = kind == Measure::kGiou3d || kind == Measure::kDiou3d ? -1 : 0;
  const bool solid = (a.half.x > 0) & (b.half.x > 0) & (result.value >= lowest);
  const bool upright = solid & (kind != Measure::kIouBev);
  const V move =
      V{result.move.x, result.move.y * pair.pose.mirror, 0}.turned(a.heading.c, a.heading.s);
  return {solid ? result.value : lowest,
          {solid ? move.x : 0, solid ? move.y : 0, upright ? result.move.z : 0,
           solid ? result.grow.x : 0, solid ? result.grow.y : 0, upright ? result.grow.z : 0,
           solid ? result.turn * pair.pose.mirror : 0}};
}

}  // namespace dp::boxes
