// Sends packets of rays through a scene: from the camera, and towards the lamps.
#pragma once

#include "trace/surfaces.h"

namespace dp::trace {

struct Scene {
  const Shape* shapes;
  const Lamp* lamps;
  int shape_count, lamp_count;
  Ground ground;

  // Returns scene `b` of the batch that starts with this scene.
  DP_HD Scene operator[](int64_t b) const {
    return {shapes + b * shape_count, lamps + b * lamp_count, shape_count, lamp_count, ground};
  }

  // Intersects the rays with every shape. Reducing a test's results over the lanes takes longer
  // than the bounding-sphere test itself, so the results for 32 shapes are reduced together.
  template <int W>
  DP_HD void intersect_shapes(Rays<W>& rays) const {
    for (int first = 0; first < shape_count; first += 32) {
      unsigned near[W] = {}, any = 0;
      for (int n = first; n < lesser(first + 32, shape_count); ++n) {
        const Shape shape = shapes[n];
        if (!shape.box.has_volume) continue;
        DP_EACH_LANE(i) near[i] |= unsigned(shape.chord(rays, i, n).exists) << (n - first);
      }
      DP_EACH_LANE(i) any |= near[i];
      for (int n = first; any; ++n, any >>= 1) {
        if (!(any & 1)) continue;
        const Shape& shape = shapes[n];
        shape.cylinder ? shape.intersect<true>(rays, n) : shape.intersect<false>(rays, n);
      }
    }
  }

  template <int W>
  DP_HD void cast(Rays<W>& rays) const {
    ground.intersect(rays);
    intersect_shapes(rays);
  }

  // Casts the rays `shadows` from the hit points of `rays` to the points (a, b) of a lamp. Sets
  // `arriving` to the fraction of its intensity that a surface facing it would receive at each hit
  // point.
  template <int W>
  DP_HD void light(const Lamp lamp, const Rays<W>& rays, const float* a, const float* b,
                   Rays<W>& shadows, float* arriving) const {
    DP_EACH_LANE(i) {
      const V point = rays.point(i), to_lamp = lamp.point(a[i], b[i]) - point;
      const float distance = to_lamp.length(), inverse = 1 / distance;
      const V towards = to_lamp * inverse;
      const float at_lamp = -lamp.frame.n.dot(towards);
      const bool faces =
          (rays.shape[i] != kSky) & (rays.normal[i].dot(towards) > 0) & (at_lamp > 0);
      shadows.start_ray(i, point, select(faces, towards, rays.normal[i]), rays.shape[i],
                        faces ? distance : 0);
      arriving[i] = faces ? at_lamp * inverse * inverse : 0;
    }
    intersect_shapes(shadows);
    DP_EACH_LANE(i) {
      const float unblocked = arriving[i];
      arriving[i] = shadows.shape[i] == kSky ? unblocked : 0;
    }
  }
};

// Divides images into square tiles of W pixels, whose rays stay close together. Each tile is one
// work item.
template <int W>
struct Tiles {
  static constexpr int kSide = W == 16 ? 4 : 1;
  static_assert(kSide * kSide == W);

  const Pinhole<float>* cameras;
  int64_t height, width;

  struct Tile {
    int64_t image, pixel[W];  // lanes past the border repeat a pixel
    Pinhole<float> camera;
    float u[W], v[W];
  };

  DP_HD int64_t per_image() const { return ceil_div(height, kSide) * ceil_div(width, kSide); }

  DP_HD Tile operator[](int64_t item) const {
    const int64_t place = item % per_image(), columns = ceil_div(width, kSide);
    const int64_t top = place / columns * kSide, left = place % columns * kSide;
    Tile tile;
    tile.image = item / per_image(), tile.camera = cameras[tile.image];
    for (int i = 0; i < W; ++i) {
      const int64_t v = lesser(top + i / kSide, height - 1),
                    u = lesser(left + i % kSide, width - 1);
      tile.pixel[i] = v * width + u, tile.u[i] = float(u), tile.v[i] = float(v);
    }
    return tile;
  }
};

// Casts the primary rays through a tile's pixel centres, and returns them with their hits.
template <int W>
DP_HD Rays<W> primary_rays(const Scene& scene, const typename Tiles<W>::Tile& tile) {
  Rays<W> rays;
  DP_EACH_LANE(i) {
    rays.start_ray(i, tile.camera.eye, tile.camera.direction(tile.u[i], tile.v[i]).unit(), kSky,
                   kFar);
  }
  scene.cast(rays);
  return rays;
}

}  // namespace dp::trace
