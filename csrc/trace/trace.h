// A path tracer. Lamps are sampled directly for the diffuse and rough lobes; the sharp lobe
// finds them by following its reflection.
#pragma once

#include "trace/brdf.h"
#include "trace/scene.h"

namespace dp::trace {

// SplitMix64's output function.
DP_HD uint64_t mix(uint64_t z) {
  z += 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

// Returns a uniform number in [0, 1). 64 random bits hold three, and `which` chooses among them.
DP_HD float uniform(uint64_t bits, int which) {
  return float(int(bits >> 21 * which) & 0x1fffff) * (1.f / 0x200000);
}

DP_HD V capped(V light, float cap) { return light * lesser(cap / light.largest(), 1.f); }

// The paths of a tile's pixels. A lane starts its next path as soon as one ends, so few lanes are
// idle.
template <int W>
struct Paths {
  // Rare bright paths would show as fireflies, so the radiance of a lamp's reflection is clamped,
  // and more tightly once the path has scattered. White is 1.
  static constexpr float kReflectionCap = 4, kScatteredCap = 0.5f;

  // The first random numbers of a path form a low-discrepancy sequence: each advances by its own
  // irrational step from one path to the next. A pixel's paths therefore cover [0, 1) more evenly
  // than independent numbers would.
  enum Draw { kU, kV, kLampA, kLampB, kLobe, kDirection1, kDirection2, kDraws };

  Rays<W> rays;
  Vectors<W> sum, weight, diffuse, rough, sharp, tangent, bitangent;
  float rough_alpha[W], sharp_alpha[W], anisotropy[W], cap[W], draws[kDraws][W];
  int path[W], bounce[W], is_mirrored[W];
  uint64_t key[W];  // the seed of the pixel's random numbers

  DP_HD void run(const Scene& scene, const typename Tiles<W>::Tile& tile, int64_t seed, int samples,
                 int bounces) {
    DP_EACH_LANE(i) {
      key[i] = mix(mix(seed) + tile.pixel[i]);
      sum.set(i, {0, 0, 0}), weight.set(i, {0, 0, 0});
      rays.start_ray(i, {0, 0, 0}, {0, 0, 1}, kSky, 0);
      path[i] = -1, bounce[i] = is_mirrored[i] = 0, cap[i] = kFar;
    }
    for (int d = 0; d < kDraws; ++d) {
      DP_EACH_LANE(i) draws[d][i] = uniform(mix(key[i] - 1 - d), 0);
    }
    while (restart(tile, samples)) {
      scene.cast(rays);
      add_lamp_reflections(scene);
      load_materials(scene);
      add_direct_light(scene);
      scatter(bounces);
    }
  }

  // Gives each idle lane its next path. Returns whether any lane has work.
  DP_HD bool restart(const typename Tiles<W>::Tile& tile, int samples) {
    constexpr float kSteps[kDraws] = {0.7548777f, 0.5698403f, 0.2928932f, 0.6339746f,
                                      0.4142136f, 0.6180340f, 0.1339746f};
    int any = 0;
    DP_EACH_LANE(i) {
      const bool starts = (rays.t[i] == 0) & (path[i] + 1 < samples);
      DP_UNROLL
      for (int d = 0; d < kDraws; ++d) {
        const float x = draws[d][i] + (starts ? kSteps[d] : 0);
        draws[d][i] = x - (x >= 1 ? 1.f : 0.f);
      }
      const float u = tile.u[i] + draws[kU][i] - 0.5f, v = tile.v[i] + draws[kV][i] - 0.5f;
      const V direction = select(starts, tile.camera.direction(u, v).unit(), rays.direction[i]);
      const float t_max = rays.t[i], limit = cap[i];
      const int from = rays.from[i], stays = !starts;
      rays.start_ray(i, select(starts, tile.camera.eye, rays.origin[i]), direction,
                     starts ? kSky : from, starts ? kFar : t_max);
      weight.set(i, select(starts, {1, 1, 1}, weight[i]));
      cap[i] = starts ? kFar : limit;
      path[i] += starts, bounce[i] *= stays, is_mirrored[i] *= stays;
      any |= rays.t[i] > 0;
    }
    return any;
  }

  // Adds the light of the lamps that rays see after a mirror-like reflection.
  DP_HD void add_lamp_reflections(const Scene& scene) {
    int any = 0;
    DP_EACH_LANE(i) any |= is_mirrored[i];
    for (int l = 0; any && l < scene.lamp_count; ++l) {
      const Lamp lamp = scene.lamps[l];
      DP_EACH_LANE(i) {
        const float share =
            lamp.radiance_fraction(rays.origin[i], rays.direction[i], rays.t[i]) * is_mirrored[i];
        sum.set(i, sum[i] +
                       capped(weight[i] * lamp.intensity * share, lesser(cap[i], +kReflectionCap)));
      }
    }
  }

  DP_HD void load_materials(const Scene& scene) {
    const float gray = scene.ground.albedo;
    int any = 0;
    DP_EACH_LANE(i) {
      diffuse.set(i, {gray, gray, gray}), rough.set(i, {0, 0, 0}), sharp.set(i, {0, 0, 0});
      rough_alpha[i] = sharp_alpha[i] = anisotropy[i] = 1, tangent.set(i, {1, 0, 0});
      any |= rays.shape[i] >= 0;
    }
    for (int i = 0; any && i < W; ++i) {
      if (rays.shape[i] < 0) continue;
      const Shape& shape = scene.shapes[rays.shape[i]];
      const Material& m = shape.material;
      const float grazing = 1 + rays.normal[i].dot(rays.direction[i]);
      const float white = m.sheen * grazing * grazing * grazing;
      diffuse.set(i, m.diffuse * (1 - white) + V{white, white, white});
      rough.set(i, m.rough), sharp.set(i, m.sharp);
      rough_alpha[i] = m.rough_alpha, sharp_alpha[i] = m.sharp_alpha, anisotropy[i] = m.anisotropy;
      tangent.set(i, V{0, 0, 1}.cross(rays.point(i) - shape.box.center));
    }
    DP_EACH_LANE(i) {
      const Frame f = Frame::about(rays.normal[i], tangent[i]);
      tangent.set(i, f.u), bitangent.set(i, f.v);
    }
  }

  DP_HD Frame frame(int i) const { return {tangent[i], bitangent[i], rays.normal[i]}; }

  // Adds the direct light on the diffuse and rough lobes, by sampling a point on each lamp.
  DP_HD void add_direct_light(const Scene& scene) {
    Rays<W> shadows;
    Vectors<W> direct;
    float arriving[W];
    int any_rough = 0;
    DP_EACH_LANE(i) direct.set(i, {0, 0, 0}), any_rough |= rough[i].largest() > 0;
    for (int l = 0; l < scene.lamp_count; ++l) {
      const V intensity = scene.lamps[l].intensity;
      scene.light(scene.lamps[l], rays, draws[kLampA], draws[kLampB], shadows, arriving);
      DP_EACH_LANE(i) {
        const float share = rays.normal[i].dot(shadows.direction[i]) * arriving[i] * (1 / kPi);
        direct.set(i, direct[i] + diffuse[i] * intensity * share);
      }
      if (!any_rough) continue;
      DP_EACH_LANE(i) {
        const float lobe = Ggx::of(rough_alpha[i], anisotropy[i])
                               .reflectance(frame(i).local(-rays.direction[i]),
                                            frame(i).local(shadows.direction[i]));
        const float share = lobe * arriving[i];
        direct.set(i, direct[i] + rough[i] * intensity * (share > 0 ? share : 0));
      }
    }
    DP_EACH_LANE(i) sum.set(i, sum[i] + capped(weight[i] * direct[i], cap[i]));
  }

  // Continues each path in a direction sampled from one lobe of its surface, or ends the path.
  DP_HD void scatter(int bounces) {
    uint64_t bits[W];
    DP_EACH_LANE(i) bits[i] = mix(key[i] + (uint64_t(bounce[i]) << 32) + path[i]);
    DP_EACH_LANE(i) {
      const bool is_first = bounce[i] == 0;
      const V random =
          select(is_first, {draws[kLobe][i], draws[kDirection1][i], draws[kDirection2][i]},
                 {uniform(bits[i], 0), uniform(bits[i], 1), uniform(bits[i], 2)});
      const float matte = diffuse[i].largest(), broad = rough[i].largest();
      const float mirror = sharp[i].largest(), total = matte + broad + mirror;
      const bool is_diffuse = random.x * total < matte;
      const bool is_sharp = (mirror > 0) & (random.x * total >= matte + broad);
      const V color = select(is_diffuse, diffuse[i], select(is_sharp, sharp[i], rough[i]));

      const float wide = rough_alpha[i], narrow = sharp_alpha[i];
      const V view = frame(i).local(-rays.direction[i]);
      const V spread = cosine_sample(random.y, random.z);
      const Ggx lobe = Ggx::of(is_sharp ? narrow : wide, anisotropy[i]);
      const V half = lobe.half_vector(spread), reflected = half * (2 * view.dot(half)) - view;
      const float kept = lobe.sample_weight(view, half, reflected);
      const V local = select(is_diffuse, spread, reflected), light = frame(i).world(local);
      const float gain = (is_diffuse ? 1 : kept) * total / color.largest();

      const bool goes_on = (rays.shape[i] != kSky) & (bounce[i] < bounces) & (local.z > 0) &
                           (gain > 0) & (gain < kFar);
      const float limit = cap[i];
      weight.set(i, select(goes_on, weight[i] * color * gain, {0, 0, 0}));
      rays.start_ray(i, select(goes_on, rays.point(i), {0, 0, 0}),
                     select(goes_on, light, {0, 0, 1}), rays.shape[i], goes_on ? kFar : 0);
      cap[i] = is_sharp ? limit : +kScatteredCap;
      is_mirrored[i] = goes_on & is_sharp, bounce[i] += goes_on;
    }
  }
};

// Work item: one tile's radiance, and the depth and shape at each pixel's centre.
template <int W>
struct TraceTile {
  Scene scenes;
  Tiles<W> tiles;
  const int64_t* seeds;
  int samples, bounces;
  float *image, *depth;
  int64_t* index;

  DP_HD void operator()(int64_t item) const {
    const auto tile = tiles[item];
    const Scene scene = scenes[tile.image];
    const Rays<W> centers = primary_rays<W>(scene, tile);
    Paths<W> paths;
    paths.run(scene, tile, seeds[tile.image], samples, bounces);
    for (int i = 0; i < W; ++i) {
      const int64_t at = tile.image * tiles.height * tiles.width + tile.pixel[i];
      const float per_depth = tile.camera.direction(tile.u[i], tile.v[i]).length();
      depth[at] = centers.shape[i] == kSky ? 0 : centers.t[i] / per_depth;
      index[at] = greater(centers.shape[i], -1);
      const V mean = paths.sum[i] * (1.f / greater(samples, 1));
      image[3 * at] = mean.x, image[3 * at + 1] = mean.y, image[3 * at + 2] = mean.z;
    }
  }
};

}  // namespace dp::trace
