// Triangles in homogeneous image coordinates (Olano and Greer, 1997), which need no clipping.
//
// Two triangles get exactly opposite functions for the edge that they share, so no pixel falls
// between them. That holds only if no product is fused with a sum.
#pragma once

#include <string.h>

#include "common/geometry.h"

namespace dp::mesh {

DP_HD double times(double a, double b) {
#if defined(__CUDA_ARCH__) && defined(__CUDACC__)
  return __dmul_rn(a, b);
#else
  return a * b;
#endif
}

DP_HD double dot(Vec3<double> a, Vec3<double> b) {
  return times(a.x, b.x) + times(a.y, b.y) + times(a.z, b.z);
}

DP_HD Vec3<double> cross(Vec3<double> a, Vec3<double> b) {
  return {times(a.y, b.z) - times(a.z, b.y), times(a.z, b.x) - times(a.x, b.z),
          times(a.x, b.y) - times(a.y, b.x)};
}

// A float32 depth above a face's number. The least one wins a pixel.
using Key = unsigned long long;
constexpr Key kNothing = ~Key(0);

struct Window {
  int left, top, right, bottom;  // inclusive

  DP_HD int64_t area() const {
    return int64_t(greater(right - left + 1, 0)) * greater(bottom - top + 1, 0);
  }
};

struct Corner {
  Vec3<double> seen;  // (u w, v w, w)
  Window window;      // the first pixel at or after it, and the last at or before it
};

struct Triangle {
  Vec3<double> edges[3];  // not negative at any (u, v, 1) inside
  double volume;

  DP_HD static Triangle through(Vec3<double> a, Vec3<double> b, Vec3<double> c) {
    const double volume = dot(a, cross(b, c)), sign = volume < 0 ? -1 : 1;
    return {{cross(b, c) * sign, cross(c, a) * sign, cross(a, b) * sign}, volume * sign};
  }

  // Where the pixel's ray meets the triangle, or else a value that is not positive.
  DP_HD double depth(int u, int v) const {
    const Vec3<double> ray{double(u), double(v), 1};
    const double a = dot(edges[0], ray), b = dot(edges[1], ray), c = dot(edges[2], ray);
    return (a >= 0) & (b >= 0) & (c >= 0) ? volume / (a + b + c) : 0;
  }

  DP_HD Key key(int u, int v, int64_t face) const {
    const float w = float(depth(u, v));
    uint32_t bits;
    memcpy(&bits, &w, sizeof(bits));
    return (w > 0) & (w < HUGE_VALF) ? Key(bits) << 32 | Key(face) : kNothing;
  }
};

// A batch of views. A mesh's part that all share has a stride of 0.
template <typename T>
struct Views {
  const T* vertices;
  const int64_t* faces;
  const double* projections;
  int64_t count, vertex_count, face_count, vertex_stride, face_stride;
  int height, width;
  bool* silhouette;
  float* depth;
  int64_t* face;

  DP_HD int64_t pixels() const { return int64_t(height) * width; }

  DP_HD Corner corner(int64_t view, int64_t vertex) const {
    const T* given = vertices + view * vertex_stride + 3 * vertex;
    const Vec3<double> point{given[0], given[1], given[2]};
    const double* p = projections + 12 * view;
    const Vec3<double> seen{dot({p[0], p[1], p[2]}, point) + p[3],
                            dot({p[4], p[5], p[6]}, point) + p[7],
                            dot({p[8], p[9], p[10]}, point) + p[11]};
    if (!(seen.z > 0)) return {seen, {0, 0, width - 1, height - 1}};
    const auto within = [](double x, int size) { return clamp(x, -1.0, double(size)); };
    const double u = within(seen.x / seen.z, width), v = within(seen.y / seen.z, height);
    const double slack = 1e-6;  // for the division's rounding
    return {seen,
            {greater(int(ceil(u - slack)), 0), greater(int(ceil(v - slack)), 0),
             lesser(int(floor(u + slack)), width - 1), lesser(int(floor(v + slack)), height - 1)}};
  }

  // The pixels that a face may cover, given its view's corners.
  DP_HD Window window(int64_t view, int64_t f, const Corner* corners) const {
    const int64_t* ids = faces + view * face_stride + 3 * f;
    const uint64_t limit = vertex_count;
    if (uint64_t(ids[0]) >= limit || uint64_t(ids[1]) >= limit || uint64_t(ids[2]) >= limit) {
      return {0, 0, -1, -1};
    }
    const Corner &a = corners[ids[0]], &b = corners[ids[1]], &c = corners[ids[2]];
    if (!(a.seen.z > 0 || b.seen.z > 0 || c.seen.z > 0)) return {0, 0, -1, -1};
    return {lesser(a.window.left, lesser(b.window.left, c.window.left)),
            lesser(a.window.top, lesser(b.window.top, c.window.top)),
            greater(a.window.right, greater(b.window.right, c.window.right)),
            greater(a.window.bottom, greater(b.window.bottom, c.window.bottom))};
  }

  // Only for a face whose window is not empty.
  DP_HD Triangle triangle(int64_t view, int64_t f, const Corner* corners) const {
    const int64_t* ids = faces + view * face_stride + 3 * f;
    return Triangle::through(corners[ids[0]].seen, corners[ids[1]].seen, corners[ids[2]].seen);
  }

  DP_HD void write(int64_t pixel, Key key) const {
    const uint32_t bits = key >> 32;
    float w;
    memcpy(&w, &bits, sizeof(w));
    silhouette[pixel] = key != kNothing;
    depth[pixel] = key == kNothing ? 0 : w;
    face[pixel] = int32_t(uint32_t(key));
  }
};

}  // namespace dp::mesh
