// How surfaces scatter light. Directions are unit vectors in a frame whose z is the normal.
#pragma once

#include "trace/packet.h"

namespace dp::trace {

// Maps the unit square to directions whose density is their cosine.
DP_HD V cosine_sample(float u1, float u2) {
  const float half = (u2 - 0.5f) * kPi, x = half * half;  // Taylor's series, for half the azimuth
  const float s = half * (1 - x * (1.f / 6 - x * (1.f / 120 - x * (1.f / 5040))));
  const float c = 1 - x * (0.5f - x * (1.f / 24 - x * (1.f / 720 - x * (1.f / 40320))));
  const float sine = sqrtf(u1) / (c * c + s * s);
  return {sine * (c * c - s * s), sine * 2 * s * c, sqrtf(1 - u1)};
}

// The GGX microfacet lobe, with its roughness along x and along y.
struct Ggx {
  float x, y;

  static DP_HD Ggx of(float alpha, float anisotropy) {
    return {alpha * anisotropy, alpha / anisotropy};
  }

  // Smith's shadowing term for one direction, divided by twice its cosine.
  DP_HD float visibility(const V& d) const {
    return 1 / (fabsf(d.z) + V{x * d.x, y * d.y, d.z}.length());
  }

  // The BRDF, multiplied by the cosine between the light and the normal.
  DP_HD float reflectance(const V& view, const V& light) const {
    const V sum = view + light, squeezed{sum.x / x, sum.y / y, sum.z};
    const float ratio = sum.dot(sum) / squeezed.dot(squeezed);
    return ratio * ratio / (kPi * x * y) * visibility(view) * visibility(light) * light.z;
  }

  // Stretching a cosine sample gives the lobe's own distribution of half vectors.
  DP_HD V half_vector(const V& sample) const {
    return V{x * sample.x, y * sample.y, sample.z}.unit();
  }

  // The reflectance, divided by the probability density with which `half_vector` samples `light`.
  DP_HD float sample_weight(const V& view, const V& half, const V& light) const {
    return 4 * visibility(view) * visibility(light) * light.z * view.dot(half) / half.z;
  }
};

}  // namespace dp::trace
