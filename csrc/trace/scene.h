// Sends packets of rays through a scene: from the camera, and towards the lamps.
#pragma once

#include "trace/surfaces.h"

namespace dp::trace {

struct Scene {
  const Shape* shapes;
  const Lamp* lamps;
  int shape_count, lamp_count;
  Ground ground;

  // Scene `b` of a batch whose first this is.
  DP_HD Scene operator[](int64_t b) const {
    return {shapes + b * shape_count, lamps + b * lamp_count, shape_count, lamp_count, ground};
  }

  // Combining the lanes' answers takes longer than a bounding test, so 32 shapes' go at once.
  template <int W>
  DP_HD void meet_shapes(Rays<W>& rays) const {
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
    meet_shapes(rays);
  }

  // Aims `shadows` from the surfaces that `rays` met at the points (a, b) of a lamp. `arriving` is
  // the share of its intensity that reaches each, on a surface that faces it.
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
      shadows.aim(i, point, pick(faces, towards, rays.normal[i]), rays.shape[i],
                  faces ? distance : 0);
      arriving[i] = faces ? at_lamp * inverse * inverse : 0;
    }
    meet_shapes(shadows);
    DP_EACH_LANE(i) {
      const float unblocked = arriving[i];
      arriving[i] = shadows.shape[i] == kSky ? unblocked : 0;
    }
  }
};

// Work items are squares of W pixels, whose rays stay close together.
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

// What the rays through a tile's pixel centres meet.
template <int W>
DP_HD Rays<W> first_hits(const Scene& scene, const typename Tiles<W>::Tile& tile) {
  Rays<W> rays;
  DP_EACH_LANE(i) {
    rays.aim(i, tile.camera.eye, tile.camera.direction(tile.u[i], tile.v[i]).unit(), kSky, kFar);
  }
  scene.cast(rays);
  return rays;
}

}  // namespace dp::trace
