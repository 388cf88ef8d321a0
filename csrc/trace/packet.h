// Rays travel in packets of W lanes, stored field by field: 16 on the CPU, where a loop over the
// lanes is one vector instruction a step, and 1 on a GPU. No lane's result depends on another's.
#pragma once

#include "common/geometry.h"

// The body must not branch, so it computes both sides of a choice and picks one.
#define DP_EACH_LANE(i) DP_VECTORISE for (int i = 0; i < W; ++i)

namespace dp::trace {

using V = Vec3<float>;

constexpr float kFar = 1e30f;
constexpr float kPi = 3.14159265358979f;
constexpr int kGround = -1, kSky = -2;

DP_HD V pick(bool first, V a, V b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z};
}

template <int W>
struct Vectors {
  float x[W], y[W], z[W];

  DP_HD V operator[](int i) const { return {x[i], y[i], z[i]}; }
  DP_HD void set(int i, V v) { x[i] = v.x, y[i] = v.y, z[i] = v.z; }
};

// Rays, and the nearest surface that each has met so far.
template <int W>
struct alignas(4 * W) Rays {
  Vectors<W> origin, direction, normal;  // directions have unit length
  float t[W];
  int shape[W];  // an index, kGround or kSky
  int from[W];   // the shape that the ray left; shapes are convex, so it cannot return

  // A lane whose `reach` is 0 is idle.
  DP_HD void aim(int i, V start, V towards, int left, float reach) {
    origin.set(i, start), direction.set(i, towards), normal.set(i, {0, 0, 1});
    t[i] = reach, shape[i] = kSky, from[i] = left;
  }

  DP_HD void meet_if(bool meets, int i, int surface, float at, V facing) {
    const float before = t[i];
    const int previous = shape[i];
    normal.set(i, pick(meets, facing, normal[i]));
    t[i] = meets ? at : before, shape[i] = meets ? surface : previous;
  }

  // Just off the surface that was met.
  DP_HD V point(int i) const { return origin[i] + direction[i] * t[i] + normal[i] * 1e-4f; }
};

}  // namespace dp::trace
