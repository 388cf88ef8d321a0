// Rays are traced in packets of W lanes, stored as a structure of arrays. W is 16 on the CPU, where
// loops over the lanes are vectorised, and 1 on a GPU. No lane's result depends on another's.
#pragma once

#include "common/geometry.h"

// The body must not branch, so it computes both sides of a choice and picks one.
#define DP_EACH_LANE(i) DP_VECTORISE for (int i = 0; i < W; ++i)

namespace dp::trace {

using V = Vec3<float>;

constexpr float kFar = 1e30f;
constexpr float kPi = 3.14159265358979f;
constexpr int kGround = -1, kSky = -2;

DP_HD V select(bool first, V a, V b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z};
}

template <int W>
struct Vectors {
  float x[W], y[W], z[W];

  DP_HD V operator[](int i) const { return {x[i], y[i], z[i]}; }
  DP_HD void set(int i, V v) { x[i] = v.x, y[i] = v.y, z[i] = v.z; }
};

// A packet of rays, with the nearest surface that each has hit so far.
template <int W>
struct alignas(4 * W) Rays {
  Vectors<W> origin, direction, normal;  // directions have unit length
  float t[W];
  int shape[W];  // an index, kGround or kSky
  int from[W];   // the shape that the ray left; shapes are convex, so it cannot return

  // Starts a new ray in lane i, of length `t_max`, that leaves the shape `left`. A lane whose
  // length is 0 is idle.
  DP_HD void start_ray(int i, V start, V towards, int left, float t_max) {
    origin.set(i, start), direction.set(i, towards), normal.set(i, {0, 0, 1});
    t[i] = t_max, shape[i] = kSky, from[i] = left;
  }

  DP_HD void record_hit_if(bool hits, int i, int surface, float at, V facing) {
    const float before = t[i];
    const int previous = shape[i];
    normal.set(i, select(hits, facing, normal[i]));
    t[i] = hits ? at : before, shape[i] = hits ? surface : previous;
  }

  // The hit point, moved slightly off the surface so that a ray from it does not hit that again.
  DP_HD V point(int i) const { return origin[i] + direction[i] * t[i] + normal[i] * 1e-4f; }
};

}  // namespace dp::trace
