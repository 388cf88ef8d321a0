// How surfaces scatter light. Directions are unit vectors in a frame whose z is the normal.
#pragma once

#include "trace/packet.h"

namespace dp::trace {

// Maps the unit square to directions whose density is their cosine.
DP_HD V cosine_sample(float tilt, float turn) {
  const float half = (turn - 0.5f) * kPi, x = half * half;  // Taylor's series, for half the azimuth
  const float s = half * (1 - x * (1.f / 6 - x * (1.f / 120 - x * (1.f / 5040))));
  const float c = 1 - x * (0.5f - x * (1.f / 24 - x * (1.f / 720 - x * (1.f / 40320))));
  const float sine = sqrtf(tilt) / (c * c + s * s);
  return {sine * (c * c - s * s), sine * 2 * s * c, sqrtf(1 - tilt)};
}

// The GGX microfacet lobe, with its roughness along x and along y.
struct Ggx {
  float x, y;

  static DP_HD Ggx of(float alpha, float stretch) { return {alpha * stretch, alpha / stretch}; }

  // Smith's shadowing term for one direction, over twice its cosine.
  DP_HD float visible(const V& d) const {
    return 1 / (fabsf(d.z) + V{x * d.x, y * d.y, d.z}.length());
  }

  // Times the cosine at the light.
  DP_HD float reflectance(const V& view, const V& light) const {
    const V sum = view + light, squeezed{sum.x / x, sum.y / y, sum.z};
    const float ratio = sum.dot(sum) / squeezed.dot(squeezed);
    return ratio * ratio / (kPi * x * y) * visible(view) * visible(light) * light.z;
  }

  // Stretching a cosine sample gives the lobe's own distribution of half vectors.
  DP_HD V half_vector(const V& sample) const {
    return V{x * sample.x, y * sample.y, sample.z}.unit();
  }

  // The reflectance over the density with which `half_vector` leads to `light`.
  DP_HD float sample_weight(const V& view, const V& half, const V& light) const {
    return 4 * visible(view) * visible(light) * light.z * view.dot(half) / half.z;
  }
};

}  // namespace dp::trace
