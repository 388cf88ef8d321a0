// The IoU of two rotated boxes and its gradient, in float64 and without epsilons.
//
// In the frame of one box, the rectangle |x| <= a, |y| <= b, Green's theorem gives the shared area
// as the integral of clamp(x, -a, a) d clamp(y, -b, b) around the other box. No polygon is built.
#pragma once

#include "common/geometry.h"

namespace dp::boxes {

using Solid = Box<double>;
using V = Vec3<double>;

// The footprint of a box in the frame of another: its centre and its unit axes.
struct Pose {
  V center, forward, left;

  static DP_HD Pose of(const Solid& box, const Solid& frame) {
    const bool parallel = box.c == frame.c && box.s == frame.s;
    const V forward = parallel ? V{1, 0, 0} : frame.local_direction({box.c, box.s, 0});
    return {frame.local_point(box.center), forward, {-forward.y, forward.x, 0}};
  }
};

// The mean of clamp(x, -a, a) as x runs evenly from x0 to x1.
DP_HD double mean_clamped(double x0, double x1, double a) {
  const double low = lesser(x0, x1), high = greater(x0, x1);
  const double middle = (clamp(low, -a, a) + clamp(high, -a, a)) / 2;
  if (low == high) return middle;
  const double below = clamp((-a - low) / (high - low), 0., 1.);
  const double above = clamp((high - a) / (high - low), 0., 1.);
  return a * (above - below) + (1 - above - below) * middle;
}

DP_HD double edge_integral(V p, V q, double a, double b) {
  const double y0 = clamp(p.y, -b, b), y1 = clamp(q.y, -b, b);
  if (y0 == y1) return 0;
  const double slope = (q.x - p.x) / (q.y - p.y);
  return (y1 - y0) * mean_clamped(p.x + (y0 - p.y) * slope, q.x + (y1 - q.y) * slope, a);
}

DP_HD double area(const Solid& box) { return 4 * box.half.x * box.half.y; }

DP_HD double shared_area(const Solid& first, const Solid& second) {
  const double reach = first.half.x + first.half.y + second.half.x + second.half.y;
  if (fabs(first.center.x - second.center.x) >= reach) return 0;
  if (fabs(first.center.y - second.center.y) >= reach) return 0;

  const bool first_is_smaller = area(first) <= area(second);
  const Solid &small = first_is_smaller ? first : second,
              &large = first_is_smaller ? second : first;
  Pose pose = Pose::of(large, small);
  pose.center.z = 0;
  const double a = small.half.x, b = small.half.y;
  const V u = pose.forward * large.half.x, v = pose.left * large.half.y, o = pose.center;

  // A separating axis makes the answer exactly zero, which the sum below would only approach.
  const double c = fabs(pose.forward.x), s = fabs(pose.forward.y);
  if (fabs(o.x) >= a + fabs(u.x) + fabs(v.x) || fabs(o.y) >= b + fabs(u.y) + fabs(v.y) ||
      fabs(o.dot(pose.forward)) >= large.half.x + a * c + b * s ||
      fabs(o.dot(pose.left)) >= large.half.y + a * s + b * c) {
    return 0;
  }
  const V p0 = o + u + v, p1 = o - u + v, p2 = o - u - v, p3 = o + u - v;
  const double sum = edge_integral(p0, p1, a, b) + edge_integral(p1, p2, a, b) +
                     edge_integral(p2, p3, a, b) + edge_integral(p3, p0, a, b);
  return clamp(sum, 0., area(small));
}

// The parts of the IoU. In bird's-eye view every height counts as 1.
struct Overlap {
  double area = 0, height = 0, united = 1;

  DP_HD Overlap(const Solid& a, const Solid& b, bool in_3d) {
    if (!(in_3d ? a.has_volume && b.has_volume : a.has_area && b.has_area)) return;
    const double ha = in_3d ? 2 * a.half.z : 1, hb = in_3d ? 2 * b.half.z : 1;
    const double apart = in_3d ? fabs(a.center.z - b.center.z) : 0;
    height = clamp((ha + hb) / 2 - apart, 0., lesser(ha, hb));
    if (height > 0) area = shared_area(a, b);
    if (area > 0) united = boxes::area(a) * ha + boxes::area(b) * hb - area * height;
  }

  DP_HD double iou() const { return lesser(area * height / united, 1.); }
};

// 1 within the limit and 0 beyond it. Counting a half on it gives equal boxes a zero gradient.
DP_HD double within(double x, double limit) { return x < limit ? 1 : x == limit ? 0.5 : 0; }

// Narrows [low, high] to where middle + t * tangent is within +-half; returns the part's weight.
DP_HD double clip(double middle, double tangent, double half, double& low, double& high) {
  if (tangent == 0) return within(fabs(middle), half);
  const double center = -middle / tangent, reach = half / fabs(tangent);
  low = greater(low, center - reach);
  high = lesser(high, center + reach);
  return 1;
}

// Adds `weight` times d IoU / d a to grad[0..6].
//
// The shared area changes by the outward speed of a's edges, integrated over their parts in b.
DP_HD void add_iou_gradient(const Solid& a, const Solid& b, bool in_3d, double weight,
                            double* grad) {
  const Overlap overlap(a, b, in_3d);
  if (!(overlap.area > 0)) return;
  const double iou = overlap.iou(), height = in_3d ? 2 * a.half.z : 1;
  const double per_shared = weight * (1 + iou) / overlap.united;
  const double per_own = -weight * iou / overlap.united;

  const Pose pose = Pose::of(a, b);
  V normal = pose.forward, world{a.c, a.s, 0};
  for (int edge = 0; edge < 4; ++edge) {
    const double offset = edge % 2 ? a.half.y : a.half.x, reach = edge % 2 ? a.half.x : a.half.y;
    const V middle = pose.center + normal * offset, tangent{-normal.y, normal.x, 0};
    double low = -reach, high = reach;
    double share = clip(middle.x, tangent.x, b.half.x, low, high);
    share *= clip(middle.y, tangent.y, b.half.y, low, high);
    if (low < high) {
      const double gain = per_shared * overlap.height * share * (high - low);
      grad[0] += gain * world.x;
      grad[1] += gain * world.y;
      grad[3 + edge % 2] += gain / 2;
      grad[6] -= gain * (low + high) / 2;
    }
    normal = tangent;
    world = {-world.y, world.x, 0};
  }
  grad[3] += per_own * 2 * a.half.y * height;
  grad[4] += per_own * 2 * a.half.x * height;
  if (!in_3d) return;
  const double top = within(pose.center.z + a.half.z, b.half.z);
  const double bottom = within(a.half.z - pose.center.z, b.half.z);
  grad[2] += per_shared * overlap.area * (top - bottom);
  grad[5] += per_shared * overlap.area * (top + bottom) / 2 + per_own * area(a);
}

// Batches of n and m boxes. Each of `a` meets all of its batch's `b`, or when aligned its twin.
struct Pairs {
  const Solid *a, *b;
  int64_t n, m;
  bool aligned, in_3d;

  DP_HD int64_t partners() const { return aligned ? 1 : m; }
  DP_HD const Solid* first_partner(int64_t row) const { return b + (aligned ? row : row / n * m); }
};

// Row item: the IoUs of one box of `a`.
template <typename T>
struct IouRow {
  Pairs pairs;
  T* iou;

  DP_HD void operator()(int64_t row, int lane, int lanes) const {
    const Solid a = pairs.a[row], *b = pairs.first_partner(row);
    for (int64_t j = lane; j < pairs.partners(); j += lanes) {
      iou[row * pairs.partners() + j] = T(Overlap(a, b[j], pairs.in_3d).iou());
    }
  }
};

// Work item: the gradient of one box of `a`, summed in a fixed order.
template <typename T>
struct IouGradient {
  Pairs pairs;
  const T* grad_iou;
  T* grad_a;

  DP_HD void operator()(int64_t row) const {
    const Solid a = pairs.a[row], *b = pairs.first_partner(row);
    double sum[7] = {};
    for (int64_t j = 0; j < pairs.partners(); ++j) {
      add_iou_gradient(a, b[j], pairs.in_3d, grad_iou[row * pairs.partners() + j], sum);
    }
    for (int k = 0; k < 7; ++k) grad_a[row * 7 + k] = T(sum[k]);
  }
};

}  // namespace dp::boxes
