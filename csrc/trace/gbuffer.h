// The G-buffer for deferred shading. Its first layer is the surface that each pixel sees, and its
// second is the surface that would be reflected there by a mirror.
#pragma once

#include "trace/scene.h"

namespace dp::trace {

constexpr int kLayers = 2;

// Work item: fills one tile of the shape indices `index` [B, 2, H, W] and of `values` [B, 2, 6 + L,
// H, W], whose channels are the point, the normal and the irradiance from each lamp.
template <int W>
struct GBufferTile {
  Scene scenes;
  Tiles<W> tiles;
  int samples;
  float* values;
  int64_t* index;

  DP_HD void operator()(int64_t item) const {
    const auto tile = tiles[item];
    const Scene scene = scenes[tile.image];
    Rays<W> rays = primary_rays<W>(scene, tile);
    store(scene, tile, rays, 0);
    DP_EACH_LANE(i) {
      const V normal = rays.normal[i], direction = rays.direction[i];
      const bool mirrors = rays.shape[i] >= 0;
      rays.start_ray(i, select(mirrors, rays.point(i), {0, 0, 0}),
                     direction - normal * (2 * direction.dot(normal)), rays.shape[i],
                     mirrors ? kFar : 0);
    }
    scene.cast(rays);
    store(scene, tile, rays, 1);
  }

  DP_HD void store(const Scene& scene, const typename Tiles<W>::Tile& tile, const Rays<W>& rays,
                   int layer) const {
    const int64_t pixels = tiles.height * tiles.width, slab = tile.image * kLayers + layer;
    float* planes = values + slab * (6 + scene.lamp_count) * pixels;
    bool any = false;
    for (int i = 0; i < W; ++i) {
      const bool hit = rays.shape[i] != kSky;
      const V point = select(hit, rays.origin[i] + rays.direction[i] * rays.t[i], {0, 0, 0});
      const V normal = select(hit, rays.normal[i], {0, 0, 0});
      const float fields[] = {point.x, point.y, point.z, normal.x, normal.y, normal.z};
      DP_UNROLL
      for (int k = 0; k < 6; ++k) planes[k * pixels + tile.pixel[i]] = fields[k];
      index[slab * pixels + tile.pixel[i]] = rays.shape[i];
      any |= hit;
    }
    for (int l = 0; l < scene.lamp_count; ++l) {
      float sum[W] = {};
      if (any) add_irradiance(scene, scene.lamps[l], rays, sum);
      for (int i = 0; i < W; ++i) planes[(6 + l) * pixels + tile.pixel[i]] = sum[i];
    }
  }

  // Every pixel samples the same lattice on the lamp, so penumbras have steps but no noise.
  DP_HD void add_irradiance(const Scene& scene, const Lamp& lamp, const Rays<W>& rays,
                            float* sum) const {
    const float share = (lamp.intensity.x + lamp.intensity.y + lamp.intensity.z) / (3 * samples);
    Rays<W> shadows;
    float a[W], b[W], arriving[W];
    for (int k = 0; k < samples; ++k) {
      const float turns = 0.5f + (k - 0.5f * (samples - 1)) * 0.618034f, part = floorf(turns);
      DP_EACH_LANE(i) a[i] = (k + 0.5f) / samples, b[i] = turns - part;
      scene.light(lamp, rays, a, b, shadows, arriving);
      DP_EACH_LANE(i) sum[i] += share * arriving[i] * rays.normal[i].dot(shadows.direction[i]);
    }
  }
};

}  // namespace dp::trace
