// The two kinds of box in which points are located. Each gives a point's coordinates in its own
// axes, and how far it reaches from its centre along x or y, with a margin for rounding.
#pragma once

#include "oriented/oriented.h"

namespace dp::points {

// [x, y, z, dx, dy, dz, yaw]
struct Upright : Box<double> {
  static constexpr int kWidth = 7;

  template <typename Stored>
  static DP_HD Upright load(const Stored* p) {
    return {Box<double>::load(p)};
  }

  DP_HD double reach(bool along_y) const {
    return half.x * fabs(along_y ? s : c) + half.y * fabs(along_y ? c : s) +
           1e-14 * (half.x + half.y);
  }
};

// [x, y, z, dx, dy, dz, qw, qx, qy, qz]
struct Tilted {
  static constexpr int kWidth = oriented::OrientedBox::kWidth;
  Vec3<double> center, half;
  Vec3<double> axes[3];
  bool has_volume;

  template <typename Stored>
  static DP_HD Tilted load(const Stored* p) {
    const auto box = oriented::OrientedBox::load(p);
    const oriented::Quaternion q = box.rotation;
    return {box.center, box.half, {q.axis(0), q.axis(1), q.axis(2)}, box.radius == box.radius};
  }

  DP_HD Vec3<double> local_point(Vec3<double> point) const {
    const Vec3<double> offset = point - center;
    return {offset.dot(axes[0]), offset.dot(axes[1]), offset.dot(axes[2])};
  }

  DP_HD double reach(bool along_y) const {
    const auto share = [&](int k) { return fabs(along_y ? axes[k].y : axes[k].x) + 1e-14; };
    return half.dot({share(0), share(1), share(2)});
  }
};

}  // namespace dp::points
