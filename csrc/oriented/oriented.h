// The IoU of two freely rotated boxes and its gradient, in float64 and with no epsilon.
//
// In the frame of the second box, |x| <= a, |y| <= b, |z| <= c, the divergence theorem gives the
// shared volume as the integral of clamp(x, -a, a) dy dz over the first box's faces, cut to the
// slabs in y and z. The integrand is continuous, so faces that coincide are no special case.
//
// The volume's derivative for the first box is each face's outward speed, integrated over its part
// inside the second. That needs only the part's area and centroid, which the same cuts give.
#pragma once

#include "common/geometry.h"

namespace dp::oriented {

using V = Vec3<double>;

struct Quaternion {
  double w;
  V v;

  DP_HD Quaternion conjugate() const { return {w, -v}; }

  // The order of the terms makes q.conjugate() * q a real number exactly.
  DP_HD Quaternion operator*(const Quaternion& o) const {
    return {w * o.w - v.dot(o.v), (o.v * w + v * o.w) + v.cross(o.v)};
  }

  // This and `axis` need a quaternion of length 1.
  DP_HD V rotate(V p) const {
    const V twice = v.cross(p) * 2;
    return p + twice * w + v.cross(twice);
  }

  // The image of axis k.
  DP_HD V axis(int k) const {
    const auto [x, y, z] = v;
    if (k == 0) return {1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)};
    if (k == 1) return {2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)};
    return {2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)};
  }
};

// A box [x, y, z, dx, dy, dz, qw, qx, qy, qz].
struct OrientedBox {
  static constexpr int kWidth = 10;
  V center, half;
  double radius;  // of the bounding sphere, enlarged to cover rounding, or NaN if the box is empty
  Quaternion rotation;
  double length;  // of the quaternion as it was given

  template <typename Stored>
  static DP_HD OrientedBox load(const Stored* p) {
    double zero = 0;  // NaN if a value is not finite
    for (int k = 0; k < kWidth; ++k) zero += 0 * double(p[k]);
    const double largest =
        greater(greater<double>(fabs(p[6]), fabs(p[7])), greater<double>(fabs(p[8]), fabs(p[9])));
    if (!(zero == 0 && p[3] > 0 && p[4] > 0 && p[5] > 0 && largest > 0)) {
      return {{0, 0, 0}, {0, 0, 0}, NAN, {1, {0, 0, 0}}, 1};
    }
    const V half = V{p[3], p[4], p[5]} * 0.5, v{p[7] / largest, p[8] / largest, p[9] / largest};
    const double w = p[6] / largest, length = sqrt(w * w + v.dot(v));
    return {{p[0], p[1], p[2]},
            half,
            half.length() * 1.000001,
            {w / length, v * (1 / length)},
            length * largest};
  }

  DP_HD double volume() const { return 8 * (half.y * half.z * half.x); }
};

// Whether two bounding spheres intersect. That of an empty box intersects none.
DP_HD bool is_near(V offset, double radii) { return offset.dot(offset) <= radii * radii; }

DP_HD bool is_near(const OrientedBox& a, const OrientedBox& b) {
  return is_near(a.center - b.center, a.radius + b.radius);
}

// A function c + u s + v t on a face, whose own coordinates (s, t) run from -1 to 1.
struct Affine {
  double c, u, v;

  DP_HD double reach() const { return fabs(u) + fabs(v); }
  DP_HD Affine operator-() const { return {-c, -u, -v}; }
};

// The area of a part of a face, and the integrals of s and t over it.
struct Moments {
  double area, s, t;
};

// A convex part of a face.
class Polygon {
 public:
  DP_HD Polygon() {
    for (int i = 0; i < 4; ++i) points_[0][i] = {i % 3 ? -1. : 1., i < 2 ? 1. : -1.};
  }

  DP_HD bool is_empty() const { return count_ == 0; }

  // Keeps the part in which f <= limit, and returns false if that is all of it.
  DP_HD bool clip(Affine f, double limit) {
    f.c -= limit;
    if (f.c + f.reach() <= 0 || is_empty()) return false;
    if (f.c - f.reach() > 0) return count_ = 0, true;
    const Point* from = points_[side_];
    const int n = count_;
    const auto at = [&](int i) { return f.c + f.u * from[i].s + f.v * from[i].t; };
    uint64_t inside = 0;
    for (int i = n; i-- > 0;) inside = 2 * inside + (at(i) <= 0);
    if (inside == (uint64_t(1) << n) - 1) return false;

    // A convex polygon has one run of vertices inside, but rounding may make more.
    Point* to = points_[side_ ^= 1];
    const auto wrapped = [&](int i) { return i < n ? i : i - n; };
    const auto crossing = [&](int in, int out) {
      const double depth = at(in), share = clamp(depth / (depth - at(out)), 0., 1.);
      return Point{from[in].s + (from[out].s - from[in].s) * share,
                   from[in].t + (from[out].t - from[in].t) * share};
    };
    int kept = 0;
    for (uint64_t starts = inside & ~(inside << 1 | inside >> (n - 1)); starts;
         starts &= starts - 1) {
      const int first = lowest_bit(starts), length = lowest_bit(~((inside | inside << n) >> first));
      if (kept + length + 2 > kCapacity) break;
      to[kept] = crossing(first, wrapped(first + n - 1));
      to[kept + length + 1] = crossing(wrapped(first + length - 1), wrapped(first + length));
      for (int i = 0; i < length; ++i) to[kept + 1 + i] = from[wrapped(first + i)];
      kept += length + 2;
    }
    count_ = kept;
    return true;
  }

  DP_HD Moments moments() const {
    if (is_empty()) return {};
    const Point *points = points_[side_], origin = points[0];
    double twice = 0, s = 0, t = 0;
    Point p = {0, 0};
    for (int i = 1; i < count_; ++i) {
      const Point q = {points[i].s - origin.s, points[i].t - origin.t};
      const double triangle = p.s * q.t - p.t * q.s;
      twice += triangle, s += triangle * (p.s + q.s), t += triangle * (p.t + q.t);
      p = q;
    }
    const double area = twice / 2;
    return {area, s * (1. / 6) + area * origin.s, t * (1. / 6) + area * origin.t};
  }

 private:
  // Six cuts of a square leave ten vertices. The rest is for those that rounding may add.
  static constexpr int kCapacity = 20;

  struct Point {
    double s, t;
  };

  Point points_[2][kCapacity];
  int side_ = 0, count_ = 4;
};

// Derivatives for a box's centre and size, and for turning it about its centre, all in its own
// axes.
struct Gradient {
  V center, size, turn;

  DP_HD void add(const Gradient& g, double weight) {
    center = center + g.center * weight, size = size + g.size * weight;
    turn = turn + g.turn * weight;
  }

  // Writes the derivatives for the box's ten stored values.
  template <typename Stored>
  DP_HD void store(const OrientedBox& box, Stored* to) const {
    const V moved = box.rotation.rotate(center);
    const auto [w, v] = box.rotation * Quaternion{0, turn * (2 / box.length)};
    const double values[] = {moved.x, moved.y, moved.z, size.x, size.y, size.z, w, v.x, v.y, v.z};
    DP_UNROLL
    for (int k = 0; k < OrientedBox::kWidth; ++k) to[k] = Stored(values[k]);
  }
};

struct Overlap {
  double iou;
  Gradient gradient;  // for the first box
};

// One face's part of the volume's integral over ds dt, and the part of the face inside the frame.
struct FacePart {
  double integral, area_in_slabs;
  Moments inside;
  // A face that lies in one of the frame's counts half in the gradient, which is then zero between
  // equal boxes.
  double share;

  static DP_HD FacePart of(Affine x, Affine y, Affine z, V half) {
    if (fabs(y.c) - half.y > y.reach() || fabs(z.c) - half.z > z.reach()) return {};
    Polygon polygon;
    bool is_cut = false;
    for (int k = 0; k < 4; ++k) {
      const Affine f = k < 2 ? y : z;
      is_cut |= polygon.clip(k % 2 ? -f : f, k < 2 ? half.y : half.z);
    }
    if (polygon.is_empty()) return {};
    const Moments in_slabs = is_cut ? polygon.moments() : Moments{4, 0, 0};
    const Moments below_top = polygon.clip(x, half.x) ? polygon.moments() : in_slabs;
    const Moments inside = polygon.clip(-x, half.x) ? polygon.moments() : below_top;
    const double above = in_slabs.area - below_top.area, below = below_top.area - inside.area;
    const auto ties = [](Affine f, double limit) {
      return (f.reach() == 0) & (fabs(f.c) == limit);
    };
    return {x.c * inside.area + x.u * inside.s + x.v * inside.t + half.x * (above - below),
            in_slabs.area, inside, ties(x, half.x) | ties(y, half.y) | ties(z, half.z) ? 0.5 : 1};
  }
};

DP_HD V absolute(V p) { return {fabs(p.x), fabs(p.y), fabs(p.z)}; }
DP_HD V cycled(V p) { return {p.y, p.z, p.x}; }

// Neither box may be empty. A caller that reads only the IoU does not pay for the gradient, because
// the compiler removes it.
DP_HD Overlap overlap(const OrientedBox& a, const OrientedBox& b) {
  const Quaternion turn = b.rotation.conjugate() * a.rotation;
  const V center = b.rotation.conjugate().rotate(a.center - b.center);
  V normal = turn.axis(0), along = turn.axis(1), across = turn.axis(2), half = a.half;

  // Most boxes that are near each other but apart are separated by the plane of a face.
  const V extent = absolute(normal) * half.x + absolute(along) * half.y + absolute(across) * half.z;
  const auto gap = [&](V axis, double own) {
    return fabs(center.dot(axis)) - (own + absolute(axis).dot(b.half));
  };
  const V gaps{gap(normal, half.x), gap(along, half.y), gap(across, half.z)};
  if (greater((absolute(center) - (extent + b.half)).largest(), gaps.largest()) >= 0) return {};

  double volume = 0, area_inside = 0, shadow = 0;
  Gradient g = {};
  for (int face = 0; face < 6;
       ++face) {  // Every two faces, the axes of `a` are renamed cyclically.
    const double sign = face % 2 ? -1 : 1, scale = half.y * half.z;
    const V c = center + normal * (sign * half.x), u = along * half.y, v = across * half.z;
    const FacePart part = FacePart::of({c.x, u.x, v.x}, {c.y, u.y, v.y}, {c.z, u.z, v.z}, b.half);
    volume += sign * normal.x * scale * part.integral, area_inside += part.inside.area;
    shadow += fabs(normal.x) * scale * part.area_in_slabs;
    const double weight = scale * part.share;
    g.center.x += sign * weight * part.inside.area, g.size.x += weight * part.inside.area / 2;
    g.turn.y += sign * weight * half.z * part.inside.t;
    g.turn.z -= sign * weight * half.y * part.inside.s;
    if (face % 2 == 0) continue;
    const V first = normal;
    normal = along, along = across, across = first, half = cycled(half);
    g = {cycled(g.center), cycled(g.size), cycled(g.turn)};
  }

  // If no face of `a` enters `b`, it holds all of `b` or none, which the sum would only approach.
  const double smaller = lesser(a.volume(), b.volume()), larger = greater(a.volume(), b.volume());
  if (area_inside == 0) volume = volume > b.volume() / 2 ? b.volume() : 0;
  // For boxes that only touch, the faces' terms cancel to no more than their rounding errors.
  if (volume <= 0x1p-50 * b.half.x * shadow + 0x1p-46 * smaller) return {};
  volume = lesser(volume, smaller);
  const double both = larger + (smaller - volume), iou = volume / both;
  if (!(iou > 0)) return {};
  Overlap result = {iou, {}};
  result.gradient.add(g, (1 + iou) / both);
  const V faces = V{half.y * half.z, half.z * half.x, half.x * half.y} * 4;
  result.gradient.size = result.gradient.size - faces * (iou / both);
  return result;
}

// Adds the gradient of the IoU for `a`, times `weight`, to `sum`. Boxes that do not overlap add
// nothing, even under the infinite weight that the logarithm of their IoU gives.
DP_HD void add_gradient(const OrientedBox& a, const OrientedBox& b, double weight, Gradient& sum) {
  if (weight == 0) return;
  const Overlap result = overlap(a, b);
  if (result.iou > 0) sum.add(result.gradient, weight);
}

}  // namespace dp::oriented
