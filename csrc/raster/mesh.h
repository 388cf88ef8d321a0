// Rasterises triangles in homogeneous image coordinates (Olano and Greer, 1997), which needs no
// clipping.
//
// Two triangles get exactly opposite functions for the edge that they share, so no pixel falls
// between them. That holds only if no product is fused with a sum.
#pragma once

#include <string.h>

#include "common/geometry.h"

namespace dp::mesh {

DP_HD double unfused_mul(double a, double b) {
#if defined(__CUDA_ARCH__) && defined(__CUDACC__)
  return __dmul_rn(a, b);
#else
  return a * b;
#endif
}

DP_HD double dot(Vec3<double> a, Vec3<double> b) {
  return unfused_mul(a.x, b.x) + unfused_mul(a.y, b.y) + unfused_mul(a.z, b.z);
}

DP_HD Vec3<double> cross(Vec3<double> a, Vec3<double> b) {
  return {unfused_mul(a.y, b.z) - unfused_mul(a.z, b.y),
          unfused_mul(a.z, b.x) - unfused_mul(a.x, b.z),
          unfused_mul(a.x, b.y) - unfused_mul(a.y, b.x)};
}

// A z-buffer entry: a float32 depth in the high 32 bits and a face index in the low 32. The
// smallest entry at a pixel is the visible face.
using DepthKey = unsigned long long;
constexpr DepthKey kNoHit = ~DepthKey(0);

// A rectangle of pixels.
struct PixelRect {
  int left, top, right, bottom;  // inclusive

  DP_HD int64_t area() const {
    return int64_t(greater(right - left + 1, 0)) * greater(bottom - top + 1, 0);
  }
};

// A vertex that has been projected into a view.
struct ProjectedVertex {
  Vec3<double> uvw;  // (u w, v w, w)
  PixelRect rect;    // left and top are its position rounded up, right and bottom rounded down
};

struct Triangle {
  Vec3<double> edges[3];  // the edge functions, none of which is negative at a (u, v, 1) inside
  double volume;

  DP_HD static Triangle through(Vec3<double> a, Vec3<double> b, Vec3<double> c) {
    const double volume = dot(a, cross(b, c)), sign = volume < 0 ? -1 : 1;
    return {{cross(b, c) * sign, cross(c, a) * sign, cross(a, b) * sign}, volume * sign};
  }

  // The depth at which the pixel's ray hits the triangle. A value that is not positive is a miss.
  DP_HD double depth(int u, int v) const {
    const Vec3<double> ray{double(u), double(v), 1};
    const double a = dot(edges[0], ray), b = dot(edges[1], ray), c = dot(edges[2], ray);
    return (a >= 0) & (b >= 0) & (c >= 0) ? volume / (a + b + c) : 0;
  }

  DP_HD DepthKey key(int u, int v, int64_t face) const {
    const float w = float(depth(u, v));
    uint32_t bits;
    memcpy(&bits, &w, sizeof(bits));
    return (w > 0) & (w < HUGE_VALF) ? DepthKey(bits) << 32 | DepthKey(face) : kNoHit;
  }
};

// The inputs and outputs for a batch of views. If all views share the vertices or the faces, the
// stride of those is 0.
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

  DP_HD ProjectedVertex project(int64_t view, int64_t vertex) const {
    const T* given = vertices + view * vertex_stride + 3 * vertex;
    const Vec3<double> point{given[0], given[1], given[2]};
    const double* p = projections + 12 * view;
    const Vec3<double> uvw{dot({p[0], p[1], p[2]}, point) + p[3],
                           dot({p[4], p[5], p[6]}, point) + p[7],
                           dot({p[8], p[9], p[10]}, point) + p[11]};
    if (!(uvw.z > 0)) return {uvw, {0, 0, width - 1, height - 1}};
    const auto within = [](double x, int size) { return clamp(x, -1.0, double(size)); };
    const double u = within(uvw.x / uvw.z, width), v = within(uvw.y / uvw.z, height);
    const double slack = 1e-6;  // for the division's rounding
    return {uvw,
            {greater(int(ceil(u - slack)), 0), greater(int(ceil(v - slack)), 0),
             lesser(int(floor(u + slack)), width - 1), lesser(int(floor(v + slack)), height - 1)}};
  }

  // The bounding rectangle of the pixels that face f may cover, given its view's projected
  // vertices.
  DP_HD PixelRect rect(int64_t view, int64_t f, const ProjectedVertex* projected) const {
    const int64_t* ids = faces + view * face_stride + 3 * f;
    const uint64_t limit = vertex_count;
    if (uint64_t(ids[0]) >= limit || uint64_t(ids[1]) >= limit || uint64_t(ids[2]) >= limit) {
      return {0, 0, -1, -1};
    }
    const ProjectedVertex &a = projected[ids[0]], &b = projected[ids[1]], &c = projected[ids[2]];
    if (!(a.uvw.z > 0 || b.uvw.z > 0 || c.uvw.z > 0)) return {0, 0, -1, -1};
    return {lesser(a.rect.left, lesser(b.rect.left, c.rect.left)),
            lesser(a.rect.top, lesser(b.rect.top, c.rect.top)),
            greater(a.rect.right, greater(b.rect.right, c.rect.right)),
            greater(a.rect.bottom, greater(b.rect.bottom, c.rect.bottom))};
  }

  // Call this only for a face whose bounding rectangle is not empty, as that checks its indices.
  DP_HD Triangle triangle(int64_t view, int64_t f, const ProjectedVertex* projected) const {
    const int64_t* ids = faces + view * face_stride + 3 * f;
    return Triangle::through(projected[ids[0]].uvw, projected[ids[1]].uvw, projected[ids[2]].uvw);
  }

  DP_HD void write(int64_t pixel, DepthKey key) const {
    const uint32_t bits = key >> 32;
    float w;
    memcpy(&w, &bits, sizeof(w));
    silhouette[pixel] = key != kNoHit;
    depth[pixel] = key == kNoHit ? 0 : w;
    face[pixel] = int32_t(uint32_t(key));
  }
};

}  // namespace dp::mesh
