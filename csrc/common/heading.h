// The unit vector of a yaw angle, and transforms into the frame that has this vector as its x axis.
#pragma once

#include <string.h>

#include "common/geometry.h"

namespace dp {

// 1 - x / (n (n + 1)) (1 - x / ((n + 2) (n + 3)) (...)): Taylor's series in the squared angle, for
// the cosine from n = 1, and for the sine over the angle from n = 2.
template <int n>
DP_HD double taylor(double x) {
  if constexpr (n > 16) {
    return 1;
  } else {
    return 1 - x * (1. / (n * (n + 1))) * taylor<n + 2>(x);
  }
}

DP_HD Vec3<double> unit_vector(double yaw) {
#ifndef __CUDA_ARCH__
  // The C library branches on the angle, and would take most of an aligned IoU's time.
  if (fabs(yaw) < 1e6) {
    constexpr double kRounder = 0x1.8p52;  // adding it leaves no fraction
    const double turns = yaw * M_2_PI + kRounder - kRounder;
    // pi / 2 in three parts, of which the first two are short enough to multiply exactly.
    const double rest =
        yaw - turns * 0x1.921fb544p0 - turns * 0x1.0b4611a6p-34 - turns * 0x1.3198a2e037073p-69;
    const double c = taylor<1>(rest * rest), s = rest * taylor<2>(rest * rest);
    const double cycle[4] = {c, -s, -c, s};
    return {cycle[int64_t(turns) & 3], cycle[(int64_t(turns) + 3) & 3], 0};
  }
#endif
  return {cos(yaw), sin(yaw), 0};
}

// A rounded difference together with its rounding error, by Knuth's two-sum.
struct ExactDifference {
  float rounded, residual;

  static DP_HD ExactDifference of(float a, float b) {
    const float rounded = a - b, taken = a - rounded;
    return {rounded, (a - (rounded + taken)) + (taken - b)};
  }
};

// The frame whose x axis has a given yaw. `local` expresses in that frame either another heading,
// which is exactly (1, 0) for an equal yaw, or the offset of a point from an origin.
template <typename T>
struct Heading {
  T c, s;

  static DP_HD Heading of(T yaw) {
    const Vec3<double> forward = unit_vector(yaw);
    return {T(forward.x), T(forward.y)};
  }

  DP_HD Vec3<T> local(const Heading& o) const {
    const bool parallel = (o.c == c) & (o.s == s);
    return {parallel ? 1 : c * o.c + s * o.s, parallel ? 0 : c * o.s - s * o.c, 0};
  }

  DP_HD Vec3<T> local(Vec3<T> point, Vec3<T> origin) const {
    const Vec3<T> d = point - origin;
    return {c * d.x + s * d.y, c * d.y - s * d.x, 0};
  }
};

// A `Heading` for float32, where the plain products would lose a small angle or a small sideways
// offset to cancellation. This keeps their relative precision by carrying the rounding errors
// along.
struct CompensatedHeading {
  static constexpr float kMaxYaw = 1000;

  float c, s;
  float yaw, skew;  // `skew` is the angle from the rounded (c, s) to the true direction

  // The heading for the angle `yaw + residual`, which may be up to twice kMaxYaw. A sine or cosine
  // near zero keeps its relative precision. Unlike sinf and cosf, this has no slow path and gives
  // the same result on every device.
  static DP_HD CompensatedHeading of(float yaw, float residual = 0) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves no fraction
    constexpr float kHigh = float(M_PI_2), kLow = float(M_PI_2 - kHigh);
    const float shifted = fmaf(yaw, float(M_2_PI), kRounder), turns = shifted - kRounder;
    const float high = fmaf(turns, -kHigh, yaw), low = fmaf(turns, -kLow, residual);
    const float rest = high + low, x = rest * rest;

    // Taylor's series for the sine and cosine, and then the rounding errors of their last steps.
    const float odd = fmaf(fmaf(fmaf(1.f / 362880, x, -1.f / 5040), x, 1.f / 120), x, -1.f / 6);
    const float even = fmaf(fmaf(fmaf(-1.f / 3628800, x, 1.f / 40320), x, -1.f / 720), x, 1.f / 24);
    const float c = fmaf(fmaf(even, x, -0.5f), x, 1.f), s = fmaf(odd * x, rest, rest);
    const float c_lost = fmaf(even * x, x, fmaf(-0.5f * rest, rest, 1 - c));
    const float s_lost = fmaf(odd * x, rest, rest - s);
    const float skew = (s_lost * c - c_lost * s) + ((high - rest) + low);

    uint32_t quadrant;  // in the last two bits
    memcpy(&quadrant, &shifted, sizeof(quadrant));
    const float u = quadrant & 1 ? -s : c, v = quadrant & 1 ? c : s;
    return {quadrant & 2 ? -u : u, quadrant & 2 ? -v : v, yaw, skew};
  }

  DP_HD Vec3<float> local(const CompensatedHeading& o) const {
    const auto angle = ExactDifference::of(o.yaw, yaw);
    const CompensatedHeading turn = of(angle.rounded, angle.residual);
    return {turn.c, turn.s, 0};
  }

  DP_HD Vec3<float> local(Vec3<float> point, Vec3<float> origin) const {
    const auto dx = ExactDifference::of(point.x, origin.x);
    const auto dy = ExactDifference::of(point.y, origin.y);
    const float ex = fmaf(skew, dy.rounded, dx.residual), ey = fmaf(-skew, dx.rounded, dy.residual);
    const float p = s * dy.rounded, q = c * dy.rounded;
    const float x_lost = fmaf(c, ex, fmaf(s, ey, fmaf(s, dy.rounded, -p)));
    const float y_lost = fmaf(-s, ex, fmaf(c, ey, fmaf(c, dy.rounded, -q)));
    return {fmaf(c, dx.rounded, p) + x_lost, fmaf(-s, dx.rounded, q) + y_lost, 0};
  }
};

}  // namespace dp
