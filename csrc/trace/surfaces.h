// What a ray can hit: bevelled boxes and cylinders, the ground with its backdrop, and lamps.
#pragma once

#include "trace/packet.h"

namespace dp::trace {

// A Lambertian lobe and two GGX lobes, each with its colour.
struct Material {
  V diffuse, rough, sharp;
  float rough_alpha, sharp_alpha;
  float sheen;       // the fraction of the diffuse colour that turns white at a grazing view
  float anisotropy;  // multiplies both alphas around the vertical axis, and divides them along it
};

struct Shape {
  static constexpr int kWidth = 22;

  Box<float> box;
  V core;  // the half sizes of the inner solid; the shape is all points within `bevel` of it
  float bevel, bounding_radius;
  bool cylinder;
  Material material;

  static DP_HD Shape load(const float* p) {
    Shape s;
    s.box = Box<float>::load(p);
    s.cylinder = p[7] != 0;
    s.bevel = clamp(p[8], 0.f, -(-s.box.half).largest());
    s.core = s.box.half - V{s.bevel, s.bevel, s.bevel};
    s.bounding_radius = V{s.core.x, s.cylinder ? 0 : s.core.y, s.core.z}.length() + s.bevel;
    s.material = {{p[9], p[10], p[11]},
                  {p[12], p[13], p[14]},
                  {p[15], p[16], p[17]},
                  p[18],
                  p[19],
                  p[20],
                  p[21]};
    return s;
  }

  // The shortest vector from the core to the local point `p`.
  template <bool kRound>
  DP_HD V offset(V p) const {
    const float z = p.z - clamp(p.z, -core.z, core.z);
    if (!kRound) return {p.x - clamp(p.x, -core.x, core.x), p.y - clamp(p.y, -core.y, core.y), z};
    const float outside = greater(1 - core.x / sqrtf(p.x * p.x + p.y * p.y), 0.f);
    return {p.x * outside, p.y * outside, z};
  }

  // The part of a ray that lies inside the shape's bounding sphere. `self` is the shape's index.
  struct Chord {
    float middle, half_squared;
    int exists;  // a bool would stop vectorisation
  };

  template <int W>
  DP_HD Chord chord(const Rays<W>& rays, int i, int self) const {
    const V to_center = box.center - rays.origin[i];
    const float along = to_center.dot(rays.direction[i]);
    const float square =
        bounding_radius * bounding_radius - to_center.dot(to_center) + along * along;
    const bool may_hit = (rays.t[i] > 0) & (rays.from[i] != self);
    return {along, square, may_hit & (square > 0) & (along > -bounding_radius)};
  }

  // Shortens the rays that enter the shape.
  //
  // The distance to a convex shape is convex along a ray. Newton's method, started outside,
  // therefore never steps past the first root, and a slope that stops falling proves a miss.
  template <bool kRound, int W>
  DP_HD void intersect(Rays<W>& rays, int self) const {
    const float epsilon =
        2e-4f * bounding_radius;  // stopping this far out keeps a sharp shape's normal defined
    Vectors<W> origin, direction;
    float s[W];
    DP_EACH_LANE(i) {
      origin.set(i, box.local_point(rays.origin[i]));
      direction.set(i, box.local_direction(rays.direction[i]));
      const Chord c = chord(rays, i, self);
      const float start = greater(c.middle - sqrtf(fabsf(c.half_squared)) - 4 * epsilon, 0.f);
      s[i] = c.exists ? start : kFar;
    }
    for (int step = 0, any = 1; step < 16 && any; ++step) {
      any = 0;
      DP_EACH_LANE(i) {
        const V away = offset<kRound>(origin[i] + direction[i] * s[i]);
        const float distance = away.length(), slope = away.dot(direction[i]);
        const float next = s[i] - (distance - bevel - epsilon) * distance / slope;
        const bool closing = (s[i] < rays.t[i]) & (slope < 0),
                   touches = distance - bevel < 2 * epsilon;
        rays.record_hit_if(closing & touches, i, self, s[i],
                           (away * (1 / distance)).rotated(box.c, box.s));
        const bool goes_on = closing & !touches;
        s[i] = goes_on ? next : kFar;
        any |= goes_on;
      }
    }
  }
};

// The plane z = 0. Past `start`, along `behind`, it curves up in a quarter circle of `radius`.
// Both are seen from the inside only, so a camera may orbit behind the backdrop.
struct Ground {
  float albedo;
  V behind;
  float start, radius;

  template <int W>
  DP_HD void intersect(Rays<W>& rays) const {
    const float flat_until = radius == 0 ? kFar : 0;
    DP_EACH_LANE(i) {
      const V origin = rays.origin[i], direction = rays.direction[i];
      const float h = origin.dot(behind) - start, z = origin.z - radius;
      const float dh = direction.dot(behind), dz = direction.z;
      const float down = -origin.z / dz;
      const bool on_plane = (dz < 0) & (origin.z > 0) & (h + down * dh <= flat_until);

      const float a = dh * dh + dz * dz, b = h * dh + z * dz;
      const float discriminant = b * b - a * (h * h + z * z - radius * radius);
      const float s = (sqrtf(greater(discriminant, 0.f)) - b) / a;
      const bool on_curve =
          (radius > 0) & (discriminant > 0) & (s > 0) & (h + s * dh >= 0) & (z + s * dz <= 0);
      const V inward = (behind * (h + s * dh) + V{0, 0, z + s * dz}) * (-1 / radius);

      const float t = on_plane ? down : s;
      rays.record_hit_if((on_plane | on_curve) & (t < rays.t[i]), i, kGround, t,
                         select(on_plane, {0, 0, 1}, inward));
    }
  }
};

// Two unit vectors that complete `n` to a right-handed frame.
struct Frame {
  V u, v, n;

  static DP_HD Frame about(const V& n) {
    const V u = select(fabsf(n.z) < 0.999f, {-n.y, n.x, 0}, {0, -n.z, n.y}).unit();
    return {u, n.cross(u), {n.x, n.y, n.z}};  // copying n whole would stop vectorisation
  }

  // The frame whose u is nearest to `along`, or any if that is parallel to `n`.
  static DP_HD Frame about(const V& n, V along) {
    const V across = n.cross(along);
    const V v = select(across.dot(across) > 1e-12f, across.unit(), about(n).v);
    return {v.cross(n), v, {n.x, n.y, n.z}};
  }

  DP_HD V local(const V& d) const { return {d.dot(u), d.dot(v), d.dot(n)}; }
  DP_HD V world(const V& d) const { return u * d.x + v * d.y + n * d.z; }
};

// A square Lambertian emitter that faces the origin.
struct Lamp {
  static constexpr int kWidth = 7;

  V position, intensity;
  Frame frame;
  float side;

  static DP_HD Lamp load(const float* p) {
    const V position{p[0], p[1], p[2]};
    return {position, V{p[4], p[5], p[6]} * (1 / kPi), Frame::about(-position.unit()), p[3]};
  }

  DP_HD V point(float a, float b) const {
    return position + frame.u * ((a - 0.5f) * side) + frame.v * ((b - 0.5f) * side);
  }

  // The fraction of `intensity` that a ray receives as radiance. It is 0 unless the ray hits the
  // lamp's front before `limit`.
  DP_HD float radiance_fraction(V origin, V direction, float limit) const {
    const float facing = direction.dot(frame.n), t = (position - origin).dot(frame.n) / facing;
    const V p = origin + direction * t - position;
    const float across = 2 * greater(fabsf(p.dot(frame.u)), fabsf(p.dot(frame.v)));
    const float share = 1 / (side * side);
    return (facing < 0) & (t > 0) & (t < limit) & (across < side) ? share : 0;
  }
};

}  // namespace dp::trace
