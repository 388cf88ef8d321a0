// IoU, GIoU and DIoU with their analytic gradients, in float64 and without branches.
//
// Each is differentiated for its first box alone: swapping the boxes gives the other gradient. A
// caller that reads only the value pays only for it, since the compiler drops the rest.
#pragma once

#include "boxes/iou.h"

namespace dp::boxes {

enum class Measure { kIouBev, kIou3d, kGiou3d, kDiou3d };  // as in dp_kernels/boxes.py

using Exact = Solid<double>;
using V = Vec3<double>;

// A quantity, and its derivatives for the first box: for moving along the axes in which `Pose`
// sees the second, for growing, and for turning.
struct Dual {
  double value;
  V move, grow;
  double turn;

  static DP_HD Dual chain(double value, const Dual& a, double per_a, const Dual& b, double per_b) {
    return {value, a.move * per_a + b.move * per_b, a.grow * per_a + b.grow * per_b,
            a.turn * per_a + b.turn * per_b};
  }

  DP_HD Dual operator+(const Dual& o) const { return chain(value + o.value, *this, 1, o, 1); }
  DP_HD Dual operator-(const Dual& o) const { return chain(value - o.value, *this, 1, o, -1); }
  DP_HD Dual operator*(const Dual& o) const {
    return chain(value * o.value, *this, o.value, o, value);
  }
  DP_HD Dual operator/(const Dual& o) const {
    const double ratio = value / o.value, per = 1 / o.value;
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
DP_HD double below(double x, double limit) { return (x < limit ? .5 : 0) + (x <= limit ? .5 : 0); }

// Turned counter-clockwise by k right angles.
DP_HD V quarter(V v, int k) {
  return k % 2 ? (k == 1 ? V{-v.y, v.x, 0} : V{v.y, -v.x, 0}) : (k == 0 ? v : -v);
}

DP_HD double dot2(V a, V b) { return a.x * b.x + a.y * b.y; }

// Two boxes in the frame of the first. Corners run counter-clockwise from the front left.
struct Pair {
  Exact a, b;
  Pose<double> pose;

  DP_HD V center() const { return {pose.x, pose.y, 0}; }
  DP_HD V forward() const { return {pose.c, pose.s, 0}; }
  static DP_HD V corner(V half, int k) {
    return {k == 0 || k == 3 ? half.x : -half.x, k < 2 ? half.y : -half.y, 0};
  }
  DP_HD V corner_a(int k) const { return corner(a.half, k); }
  DP_HD V corner_b(int k) const { return center() + corner(b.half, k).turned(pose.c, pose.s); }

  // The area changes by the outward speed of a's edges, integrated over their parts inside b.
  DP_HD Dual area() const {
    Dual area{shared_area(a, b), {}, {}, 0};
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const V normal = quarter({1, 0, 0}, k);
      const double offset = k % 2 ? a.half.y : a.half.x, reach = k % 2 ? a.half.x : a.half.y;
      const V middle = (quarter({offset, 0, 0}, k) - center()).turned(pose.c, -pose.s);
      const V tangent = quarter({pose.s, pose.c, 0}, k);
      double from = -reach, to = reach;
      double share = clip(middle.x, tangent.x, b.half.x, from, to);
      share *= clip(middle.y, tangent.y, b.half.y, from, to);
      const double length = from < to ? share * (to - from) : 0;
      area.move = area.move + normal * length;
      (k % 2 ? area.grow.y : area.grow.x) += length / 2;
      area.turn -= from < to ? length * (from + to) / 2 : 0;
    }
    return area;
  }

  // Narrows [from, to] to where |middle + t * tangent| <= half, and returns that part's weight.
  static DP_HD double clip(double middle, double tangent, double half, double& from, double& to) {
    const double per = 1 / tangent;
    const double first = (-half - middle) * per, second = (half - middle) * per;
    const bool crosses = fabs(per) < HUGE_VAL;
    from = crosses ? greater(from, lesser(first, second)) : from;
    to = crosses ? lesser(to, greater(first, second)) : to;
    return crosses ? 1 : below(fabs(middle), half);
  }

  DP_HD Dual height() const {
    const double top = below(a.half.z, b.half.z + (b.z - a.z));
    const double bottom = below(a.half.z, b.half.z - (b.z - a.z));
    return {shared_height(a, b), {0, 0, top - bottom}, {0, 0, (top + bottom) / 2}, 0};
  }

  // From the lower bottom to the higher top.
  DP_HD Dual span() const {
    const Dual shared = height();
    const double value =
        greater(a.half.z + b.half.z + fabs(a.z - b.z), 2 * greater(a.half.z, b.half.z));
    return {value, -shared.move, {0, 0, 1 - shared.grow.z}, 0};
  }

  // The area of the footprints' convex hull.
  //
  // The edges' eight normals cut the directions into arcs. Within an arc each box has one outermost
  // corner, and the lead passes between them at most once. So the hull is the polygon through the
  // leaders at both ends of each arc. At a tie, any point between the two is on the hull.
  DP_HD Dual hull() const {
    double at_a[4], at_b[4];  // whether a leads, at its own normals and at b's
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const V axis = quarter({1, 0, 0}, k), normal = quarter(forward(), k);
      at_a[k] = below(dot2(corner_b((k + 3) % 4), axis), k % 2 ? a.half.y : a.half.x);
      at_b[k] = below(dot2(corner_b(k), normal), dot2(corner_a(k), normal));
    }
    double lead[16];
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
      const V force = quarter(point[(i + 1) % 16] - point[(i + 15) % 16], 3) * 0.5;
      hull.value += point[i].x * force.x;
      hull.pull(i / 4, corner_a(i / 4), force * lead[i]);
    }
    // The sum cancels for boxes 1e16 sizes apart, but the hull holds a trapezium between centres.
    const double width = lesser(a.half.x, a.half.y) + lesser(b.half.x, b.half.y);
    hull.value = greater(hull.value, width * greater(fabs(pose.x), fabs(pose.y)));
    return hull;
  }

  // The squared distance between the two corners of the footprints that lie furthest apart.
  DP_HD Dual diameter() const {
    const double own = 4 * dot2(a.half, a.half), other = 4 * dot2(b.half, b.half);
    double across[16], most = greater(own, other);
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const V gap = corner_a(i / 4) - corner_b(i % 4);
      most = greater(most, across[i] = dot2(gap, gap));
    }
    // Pairs that tie share the gradient.
    double ties = own == most ? 1 : 0;
    Dual sum{0, {}, V{a.half.x, a.half.y, 0} * (4 * ties), 0};
    ties += other == most ? 1 : 0;
    DP_UNROLL
    for (int i = 0; i < 16; ++i) {
      const double tie = across[i] == most ? 1 : 0;
      sum.pull(i / 4, corner_a(i / 4), (corner_a(i / 4) - corner_b(i % 4)) * (2 * tie));
      ties += tie;
    }
    return {most, sum.move * (1 / ties), sum.grow * (1 / ties), sum.turn / ties};
  }
};

// A measure, and its gradient for the first box's [x, y, z, dx, dy, dz, yaw].
struct Measured {
  double value, gradient[7];

  // Zero stays zero under an infinite weight, such as the logarithm of an IoU of 0 gives.
  static DP_HD double weighted(double gradient, double weight) {
    return gradient == 0 ? 0 : gradient * weight;
  }
};

template <Measure kind>
DP_HD Measured measure(const Exact& a, const Exact& b) {
  const Pair pair{a, b, Pose<double>::of(b, a)};
  const Dual product = pair.area() * pair.height();
  const double meets = product.value > 0 ? 1 : 0;  // mere contact has no gradient
  const Dual shared = {product.value, product.move * meets, product.grow * meets,
                       product.turn * meets};
  const V faces{4 * a.half.y * a.half.z, 4 * a.half.x * a.half.z, a.area()};
  const Dual united{united_volume(a, b, shared.value), -shared.move, faces - shared.grow,
                    -shared.turn};

  Dual result = shared / united;
  if constexpr (kind == Measure::kGiou3d) {
    const Dual filled = united / (pair.hull() * pair.span());
    result = Dual::chain(result.value - (1 - lesser(filled.value, 1.)), result, 1, filled, 1);
  } else if constexpr (kind == Measure::kDiou3d) {
    const V offset{pair.pose.x, pair.pose.y, b.z - a.z};
    const Dual distance{offset.dot(offset), offset * -2., {}, 0}, span = pair.span();
    result = result - distance / (pair.diameter() + span * span);
  }

  constexpr double lowest = kind == Measure::kGiou3d || kind == Measure::kDiou3d ? -1 : 0;
  const bool solid = (a.half.x > 0) & (b.half.x > 0) & (result.value >= lowest);
  const bool upright = solid & (kind != Measure::kIouBev);
  const V move = V{result.move.x, result.move.y * pair.pose.mirror, 0}.turned(a.c, a.s);
  return {solid ? result.value : lowest,
          {solid ? move.x : 0, solid ? move.y : 0, upright ? result.move.z : 0,
           solid ? result.grow.x : 0, solid ? result.grow.y : 0, upright ? result.grow.z : 0,
           solid ? result.turn * pair.pose.mirror : 0}};
}

}  // namespace dp::boxes
