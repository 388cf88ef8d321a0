// A box as the overlap kernels hold it, and where one box lies as seen from another.
#pragma once

#include "common/heading.h"

namespace dp::boxes {

// `clamp` that sends NaN to `low`, in two instructions on either kind of processor.
template <typename T>
DP_HD T bound(T x, T low, T high) {
#ifdef __CUDA_ARCH__
  return fmin(fmax(x, low), high);
#else
  return clamp(x, low, high);
#endif
}

// A circle around a footprint, which rules out most pairs. It errs towards meeting.
template <typename T>
struct Disc {
  T x, y, radius;  // a NaN radius meets nothing

  // Padded against rounding, and floored so that its square is a normal float32.
  static DP_HD Disc around(T x, T y, T radius) {
    return {x, y, greater(radius * T(1.00001), T(1e-15))};
  }

  DP_HD T squared_distance(const Disc& o) const {
    return (x - o.x) * (x - o.x) + (y - o.y) * (y - o.y);
  }

  DP_HD bool meets(const Disc& o) const {
    return squared_distance(o) <= (radius + o.radius) * (radius + o.radius);
  }
};

template <typename T>
struct Solid {
  Disc<T> disc;
  T z;
  Vec3<T> half;
  T c, s;  // of the yaw

  static DP_HD Solid empty() { return {{0, 0, T(NAN)}, 0, {0, 0, 0}, 1, 0}; }

  // From [x, y, z, dx, dy, dz, yaw]. In bird's-eye view, every box is one unit high at z = 0.
  template <typename Stored>
  static DP_HD Solid load(const Stored* p, bool in_3d) {
    const T x = p[0], y = p[1], z = in_3d ? p[2] : 0, yaw = p[6];
    const Vec3<T> size{T(p[3]), T(p[4]), T(in_3d ? p[5] : 1)}, half = size * T(0.5);
    const bool finite = 0 * x + 0 * y + 0 * z + 0 * size.x + 0 * size.y + 0 * size.z + 0 * yaw == 0;
    if (!(finite && size.x > 0 && size.y > 0 && size.z > 0)) return empty();
    const T radius = sqrt(half.x * half.x + half.y * half.y);
    const Vec3<T> forward = heading(yaw);
    return {Disc<T>::around(x, y, radius), z, half, forward.x, forward.y};
  }

  DP_HD T area() const { return 4 * half.x * half.y; }
  DP_HD T volume() const { return area() * (2 * half.z); }
};

// A box's footprint in the axes of another, mirrored in y where that makes c and s non-negative.
// Rectangles are symmetric, so neither that nor a half turn changes any overlap.
template <typename T>
struct Pose {
  T x, y, c, s;
  T mirror;  // -1 if mirrored, else 1

  static DP_HD Pose of(const Solid<T>& box, const Solid<T>& frame) {
    const T dx = box.disc.x - frame.disc.x, dy = box.disc.y - frame.disc.y;
    const bool parallel = (box.c == frame.c) & (box.s == frame.s);
    const T c = parallel ? 1 : frame.c * box.c + frame.s * box.s;
    const T s = parallel ? 0 : frame.c * box.s - frame.s * box.c;
    const T mirror = c * s < 0 ? -1 : 1;
    return {frame.c * dx + frame.s * dy, mirror * (frame.c * dy - frame.s * dx), fabs(c), fabs(s),
            mirror};
  }
};

}  // namespace dp::boxes
