// The form in which the IoU and NMS kernels hold a box, and the pose of one box in another's frame.
#pragma once

#include <type_traits>

#include "common/heading.h"

namespace dp::boxes {

// `clamp` that sends NaN to `low`, in two instructions on either kind of processor.
template <typename T>
DP_HD T clamp_nan_to_low(T x, T low, T high) {
#ifdef __CUDA_ARCH__
  return fmin(fmax(x, low), high);
#else
  return clamp(x, low, high);
#endif
}

// The bounding circle of a footprint. Testing two circles cheaply rules out most pairs of boxes.
// Rounding can only make them intersect when they should not, never the reverse.
template <typename T>
struct Circle {
  T x, y, radius;  // a circle with a NaN radius intersects nothing

  // The radius is enlarged to cover rounding, and kept large enough for its square to be a normal
  // float32.
  static DP_HD Circle around(T x, T y, T radius) {
    return {x, y, greater(radius * T(1.00001), T(1e-15))};
  }

  DP_HD T squared_distance(const Circle& o) const {
    return (x - o.x) * (x - o.x) + (y - o.y) * (y - o.y);
  }

  DP_HD bool intersects(const Circle& o) const {
    return squared_distance(o) <= (radius + o.radius) * (radius + o.radius);
  }
};

// A box that is rotated about z, with its half sizes and the cosine and sine of its yaw.
template <typename T,
          typename H = std::conditional_t<sizeof(T) == 4, CompensatedHeading, Heading<T>>>
struct RotatedBox {
  Circle<T> circle;
  T z;
  Vec3<T> half;
  H heading;  // NaN in a float32 box that is out of range

  static DP_HD RotatedBox empty() { return {{0, 0, T(NAN)}, 0, {0, 0, 0}, {1, 0}}; }

  // Loads [x, y, z, dx, dy, dz, yaw]. Unless `in_3d`, the box is made one unit high at z = 0.
  template <typename Stored>
  static DP_HD RotatedBox load(const Stored* p, bool in_3d) {
    return load(p, in_3d, [](T yaw) { return H::of(yaw); });
  }

  // Loads a box as above, but takes its heading from heading_of(yaw).
  template <typename Stored, typename HeadingOf>
  static DP_HD RotatedBox load(const Stored* p, bool in_3d, const HeadingOf& heading_of) {
    const T x = p[0], y = p[1], z = in_3d ? p[2] : 0, yaw = p[6];
    const Vec3<T> size{T(p[3]), T(p[4]), T(in_3d ? p[5] : 1)}, half = size * T(0.5);
    const bool finite = 0 * x + 0 * y + 0 * z + 0 * size.x + 0 * size.y + 0 * size.z + 0 * yaw == 0;
    if (!(finite && size.x > 0 && size.y > 0 && size.z > 0)) return empty();
    const T radius = sqrt(half.x * half.x + half.y * half.y);
    const H heading = heading_of(in_range(half, yaw) ? yaw : T(NAN));
    return {Circle<T>::around(x, y, radius), z, half, heading};
  }

  // The limits on the sizes keep volumes within float32's range.
  static DP_HD bool in_range(Vec3<T> half, T yaw) {
    return sizeof(T) == 8 || (lesser(half.x, lesser(half.y, half.z)) > T(1e-9) &&
                              half.largest() < T(1e9) && fabs(yaw) <= CompensatedHeading::kMaxYaw);
  }

  DP_HD bool is_empty() const { return !(circle.radius > 0); }
  DP_HD T area() const { return 4 * half.x * half.y; }
  DP_HD T volume() const { return area() * (2 * half.z); }
};

using RotatedBox64 = RotatedBox<double>;

// The position and heading of a footprint in another's axes, mirrored in y if that is needed to
// make c and s non-negative. Rectangles are symmetric, so neither mirroring nor a half turn changes
// an overlap.
template <typename T>
struct Pose {
  T x, y, c, s;
  T mirror;  // -1 if mirrored, else 1

  // `turn` is the box's heading in the frame's axes.
  template <typename H>
  static DP_HD Pose of(const RotatedBox<T, H>& box, const RotatedBox<T, H>& frame, Vec3<T> turn) {
    const Vec3<T> offset =
        frame.heading.local({box.circle.x, box.circle.y, 0}, {frame.circle.x, frame.circle.y, 0});
    const T mirror = turn.x * turn.y < 0 ? -1 : 1;
    return {offset.x, mirror * offset.y, fabs(turn.x), fabs(turn.y), mirror};
  }
};

}  // namespace dp::boxes
