// A path tracer. Lamps are sampled directly for the diffuse and rough lobes; the sharp lobe
// finds them by following its reflection.
#pragma once

#include "trace/surfaces.h"

namespace dp::trace {

// SplitMix64's output function.
DP_HD uint64_t mix(uint64_t z) {
  z += 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

// A counter-based generator: a draw depends only on the pixel's key, the path and its position.
struct Random {
  uint64_t key;
  int path, draws = 0;

  DP_HD float uniform() { return to_unit(mix(mix(key + draws++) + path)); }

  // A draw that advances by `step` from each path to the next, from a random start. With a badly
  // approximable step, a pixel's paths cover [0, 1) more evenly than independent draws would.
  DP_HD float spread(float step) {
    const float x = to_unit(mix(key + draws++)) + path * step;
    return x - floorf(x);
  }

  static DP_HD float to_unit(uint64_t bits) { return float(int(bits >> 40)) * (1.f / (1 << 24)); }
};

// Smith's shadowing term for one direction.
DP_HD float ggx_visible(float cosine, float alpha) {
  return 2 * cosine / (cosine + sqrtf(alpha * alpha + (1 - alpha * alpha) * cosine * cosine));
}

// The GGX reflectance times the cosine at the light.
DP_HD float ggx(V normal, V view, V light, float alpha) {
  const float n_v = greater(normal.dot(view), 1e-4f), n_h = normal.dot((view + light).unit());
  const float spread = n_h * n_h * (alpha * alpha - 1) + 1;
  const float density = alpha * alpha / (kPi * spread * spread);
  return density * ggx_visible(n_v, alpha) * ggx_visible(normal.dot(light), alpha) / (4 * n_v);
}

// Maps (u, phi) to a GGX reflection `light`, and returns its weight.
DP_HD float sample_ggx(V normal, V view, float alpha, float u, float phi, V& light) {
  const float n_h = sqrtf((1 - u) / (1 - u + alpha * alpha * u));
  const V half = Frame::about(normal).direction(n_h, phi);
  const float v_h = view.dot(half), n_v = greater(normal.dot(view), 1e-4f);
  light = half * (2 * v_h) - view;
  if (v_h <= 0 || normal.dot(light) <= 0) return 0;
  return ggx_visible(n_v, alpha) * ggx_visible(normal.dot(light), alpha) * v_h / (n_v * n_h);
}

constexpr int kGround = -1, kSky = -2;

struct Hit {
  int shape;  // or kGround, or kSky
  float t;
  V normal;
};

struct Scene {
  const Shape* shapes;
  const Lamp* lamps;
  int shape_count, lamp_count;
  Ground ground;

  // Shapes are convex, so a ray cannot return to the shape `from` that it left.
  DP_HD Hit nearest(const Ray& ray, int from) const {
    Hit hit{kSky, kFar, {0, 0, 1}};
    if (ground.intersect(ray, hit.t, hit.normal)) hit.shape = kGround;
    for (int i = 0; i < shape_count; ++i) {
      if (i != from && shapes[i].intersect(ray, hit.t, hit.normal)) hit.shape = i;
    }
    return hit;
  }

  DP_HD bool blocked(const Ray& ray, float limit, int from) const {
    V normal;
    for (int i = 0; i < shape_count; ++i) {
      if (i != from && shapes[i].intersect(ray, limit, normal)) return true;
    }
    return false;
  }

  // Light reflected towards `view` from the point (a, b) of every lamp.
  DP_HD V direct(V point, const Hit& hit, const Material& m, V view, float a, float b) const {
    V sum{0, 0, 0};
    for (int i = 0; i < lamp_count; ++i) {
      const V to_lamp = lamps[i].point(a, b) - point;
      const float distance = to_lamp.length(), inverse = 1 / distance;
      const V light = to_lamp * inverse;
      const float at_surface = hit.normal.dot(light), at_lamp = -lamps[i].frame.n.dot(light);
      if (!(at_surface > 0 && at_lamp > 0) || blocked({point, light}, distance, hit.shape))
        continue;
      V reflected = m.diffuse * (at_surface / kPi);
      if (m.rough.largest() > 0) {
        reflected = reflected + m.rough * ggx(hit.normal, view, light, m.rough_alpha);
      }
      sum = sum + reflected * lamps[i].intensity * (at_lamp * inverse * inverse);
    }
    return sum;
  }

  DP_HD V radiance(Ray ray, int bounces, Random& random) const {
    // Rare bright paths would be fireflies, so a lamp's reflection is capped, and more tightly
    // once the path has scattered. White is 1.
    constexpr float kGlintCap = 4, kScatteredCap = 0.5f;
    const float a = random.spread(0.2928932f), b = random.spread(0.6339746f);
    V sum{0, 0, 0}, weight{1, 1, 1};
    float cap = kFar;
    Hit hit = nearest(ray, kSky);
    for (int bounce = 0; hit.shape != kSky; ++bounce) {
      const float gray = ground.albedo;
      const Material m = hit.shape == kGround
                             ? Material{{gray, gray, gray}, {0, 0, 0}, {0, 0, 0}, 1, 1}
                             : shapes[hit.shape].material;
      const V point = ray.at(hit.t) + hit.normal * 1e-4f, view = -ray.direction;
      sum = sum + capped(weight * direct(point, hit, m, view, a, b), cap);

      const float diffuse = m.diffuse.largest(), rough = m.rough.largest();
      const float sharp = m.sharp.largest(), total = diffuse + rough + sharp;
      if (bounce == bounces || !(total > 0)) break;
      const float choice = (bounce ? random.uniform() : random.spread(0.4142136f)) * total;
      const float u = bounce ? random.uniform() : random.spread(0.6180340f);
      const float phi = (bounce ? random.uniform() : random.spread(0.1339746f)) * 2 * kPi;
      const bool is_sharp = sharp > 0 && choice >= diffuse + rough;
      ray.origin = point;
      if (choice < diffuse) {
        ray.direction = Frame::about(hit.normal).direction(sqrtf(1 - u), phi);
        weight = weight * m.diffuse * (total / diffuse);
      } else {
        const float alpha = is_sharp ? m.sharp_alpha : m.rough_alpha;
        const float gain = sample_ggx(hit.normal, view, alpha, u, phi, ray.direction);
        if (!(gain > 0)) break;
        weight =
            weight * (is_sharp ? m.sharp : m.rough) * (gain * total / (is_sharp ? sharp : rough));
      }
      if (!is_sharp) cap = kScatteredCap;

      hit = nearest(ray, hit.shape);
      for (int i = 0; is_sharp && i < lamp_count; ++i) {
        sum = sum + capped(weight * lamps[i].radiance(ray, hit.t), lesser(cap, kGlintCap));
      }
    }
    return sum;
  }

  static DP_HD V capped(V light, float cap) {
    return light.largest() > cap ? light * (cap / light.largest()) : light;
  }
};

// Work item: one pixel's radiance, and the depth and shape at its centre.
struct TracePixel {
  Scene scenes;  // the first of the batch; the others' shapes and lamps follow its own
  const Pinhole<float>* cameras;
  const int64_t* seeds;
  int64_t height, width;
  int samples, bounces;
  float *image, *depth;
  int64_t* index;

  DP_HD void operator()(int64_t i) const {
    const int64_t b = i / (height * width), pixel = i % (height * width);
    const float u = float(pixel % width), v = float(pixel / width);
    const Pinhole<float> camera = cameras[b];
    Scene scene = scenes;
    scene.shapes += b * scene.shape_count;
    scene.lamps += b * scene.lamp_count;

    const V center = camera.direction(u, v);
    const Hit hit = scene.nearest({camera.eye, center.unit()}, kSky);
    depth[i] = hit.shape == kSky ? 0 : hit.t / center.length();
    index[i] = greater(hit.shape, -1);

    const uint64_t key = mix(mix(seeds[b]) + pixel);
    V sum{0, 0, 0};
    for (int path = 0; path < samples; ++path) {
      Random random{key, path};
      const float du = random.spread(0.7548777f) - 0.5f, dv = random.spread(0.5698403f) - 0.5f;
      const Ray ray{camera.eye, camera.direction(u + du, v + dv).unit()};
      sum = sum + scene.radiance(ray, bounces, random) * (1.f / samples);
    }
    image[3 * i] = sum.x, image[3 * i + 1] = sum.y, image[3 * i + 2] = sum.z;
  }
};

}  // namespace dp::trace
