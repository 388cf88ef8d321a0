// What a ray can hit: bevelled boxes and cylinders, the ground with its backdrop, and lamps.
#pragma once

#include "common/geometry.h"

namespace dp::trace {

using V = Vec3<float>;

constexpr float kFar = 1e30f;
constexpr float kPi = 3.14159265358979f;

struct Ray {
  V origin, direction;  // the direction has unit length

  DP_HD V at(float t) const { return origin + direction * t; }
};

// A Lambertian lobe and two GGX lobes, each with its colour.
struct Material {
  V diffuse, rough, sharp;
  float rough_alpha, sharp_alpha;
};

struct Shape {
  static constexpr int kWidth = 20;

  Box<float> box;
  V core;  // the half sizes of the solid whose `bevel`-neighbourhood is the shape
  float bevel, bound;
  bool cylinder;
  Material material;

  static DP_HD Shape load(const float* p) {
    Shape s;
    s.box = Box<float>::load(p);
    s.cylinder = p[7] != 0;
    s.bevel = clamp(p[8], 0.f, -(-s.box.half).largest());
    s.core = s.box.half - V{s.bevel, s.bevel, s.bevel};
    s.bound = V{s.core.x, s.cylinder ? 0 : s.core.y, s.core.z}.length() + s.bevel;
    s.material = {{p[9], p[10], p[11]}, {p[12], p[13], p[14]}, {p[15], p[16], p[17]}, p[18], p[19]};
    return s;
  }

  // The shortest vector from the core to the local point `p`.
  DP_HD V offset(V p) const {
    const float z = p.z - clamp(p.z, -core.z, core.z);
    if (!cylinder) {
      return {p.x - clamp(p.x, -core.x, core.x), p.y - clamp(p.y, -core.y, core.y), z};
    }
    const float radius = sqrtf(p.x * p.x + p.y * p.y);
    const float outside = radius > core.x ? 1 - core.x / radius : 0;
    return {p.x * outside, p.y * outside, z};
  }

  // Whether the ray enters the shape before `t`; if so, updates `t` and `normal`.
  //
  // The distance to a convex shape is convex along a ray. Newton's method, started outside,
  // therefore never steps past the first root, and a slope that stops falling proves a miss.
  DP_HD bool intersect(const Ray& ray, float& t, V& normal) const {
    const V to_center = box.center - ray.origin;
    const float along = to_center.dot(ray.direction);
    const float chord2 = bound * bound - to_center.dot(to_center) + along * along;
    if (!(chord2 > 0) || along < -bound || !box.has_volume) return false;

    const Ray local{box.local_direction(-to_center), box.local_direction(ray.direction)};
    const float skin = 2e-4f * bound;  // stopping this far out keeps a sharp shape's normal defined
    float s = greater(along - sqrtf(chord2) - 4 * skin, 0.f);
    for (int step = 0; step < 16 && s < t; ++step) {
      const V away = offset(local.at(s));
      const float distance = away.length(), slope = away.dot(local.direction);
      if (!(slope < 0)) return false;
      if (distance - bevel < 2 * skin) {
        t = s;
        normal = (away * (1 / distance)).turned(box.c, box.s);
        return true;
      }
      s -= (distance - bevel - skin) * distance / slope;
    }
    return false;
  }
};

// The plane z = 0. Past `start`, along `behind`, it curves up in a quarter circle of `radius`.
// Both are seen from the inside only, so a camera may orbit behind the backdrop.
struct Ground {
  float albedo;
  V behind;
  float start, radius;

  DP_HD bool intersect(const Ray& ray, float& t, V& normal) const {
    if (ray.direction.z < 0 && ray.origin.z > 0) {
      const float s = -ray.origin.z / ray.direction.z;
      if (radius == 0 || ray.at(s).dot(behind) <= start) {
        t = s;
        normal = {0, 0, 1};
        return true;
      }
    }
    const float h = ray.origin.dot(behind) - start, z = ray.origin.z - radius;
    const float dh = ray.direction.dot(behind), dz = ray.direction.z;
    const float a = dh * dh + dz * dz, b = h * dh + z * dz;
    const float discriminant = b * b - a * (h * h + z * z - radius * radius);
    if (radius == 0 || !(discriminant > 0)) return false;
    const float s = (sqrtf(discriminant) - b) / a;
    if (s <= 0 || h + s * dh < 0 || z + s * dz > 0) return false;
    t = s;
    normal = (behind * (h + s * dh) + V{0, 0, z + s * dz}) * (-1 / radius);
    return true;
  }
};

// Two unit vectors that complete `n` to a right-handed frame.
struct Frame {
  V u, v, n;

  static DP_HD Frame about(V n) {
    const V u = (fabsf(n.z) < 0.999f ? V{-n.y, n.x, 0} : V{0, -n.z, n.y}).unit();
    return {u, n.cross(u), n};
  }

  DP_HD V direction(float cos_theta, float phi) const {
    const float sin_theta = sqrtf(greater(1 - cos_theta * cos_theta, 0.f));
    return u * (sin_theta * cosf(phi)) + v * (sin_theta * sinf(phi)) + n * cos_theta;
  }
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

  // The radiance that a ray meets here, if nothing stops it before `limit`.
  DP_HD V radiance(const Ray& ray, float limit) const {
    const float facing = ray.direction.dot(frame.n);
    const float t = (position - ray.origin).dot(frame.n) / facing;
    const V p = ray.at(t) - position;
    const bool hit = facing < 0 && t > 0 && t < limit && 2 * fabsf(p.dot(frame.u)) < side &&
                     2 * fabsf(p.dot(frame.v)) < side;
    return hit ? intensity * (1 / (side * side)) : V{0, 0, 0};
  }
};

}  // namespace dp::trace
