// Where a voxel falls in the frustum. dp_kernels/triton/lift.py does the same on the GPU.
//
// The frustum volume is features x depth, so its trilinear sample factors into a sum over four
// pixels of: bilinear weight x depth interpolated between two bins x that pixel's features.
#pragma once

#include "common/geometry.h"

namespace dp::lift {

enum Spacing { kLid, kUniform, kSid };

// One axis of a linear interpolation. A tap outside the axis has a valid index and no weight.
struct Taps {
  int64_t index[2];
  double weight[2];

  // `x` must lie in (-1, size).
  static DP_HD Taps at(double x, int64_t size) {
    const double floored = floor(x), above = x - floored;
    const int64_t low = int64_t(floored);
    return {{greater<int64_t>(low, 0), lesser(low + 1, size - 1)},
            {low >= 0 ? 1 - above : 0, low + 1 < size ? above : 0}};
  }
};

struct Sample {
  Taps u, v, bin;
};

struct Geometry {
  Vec3<double> first, step;  // the centre of the first voxel, and the size of one
  int64_t nx, height, width, bins;
  double near, far;
  Spacing spacing;

  // The continuous bin at depth w, or NaN where there is none.
  DP_HD double bin_at(double w) const {
    if (spacing == kSid) return bins * log((1 + w) / (1 + near)) / log((1 + far) / (1 + near));
    const double share = (w - near) / (far - near);
    return spacing == kUniform ? bins * share : sqrt(0.25 + share * bins * (bins + 1)) - 0.5;
  }

  // False if the voxel at level z of this bird's-eye cell is outside the frustum.
  DP_HD bool locate(const double* p, int64_t cell, int64_t z, Sample& sample) const {
    const auto point = first + step * Vec3<double>{double(cell % nx), double(cell / nx), double(z)};
    const double w = point.dot({p[8], p[9], p[10]}) + p[11];
    const double u = (point.dot({p[0], p[1], p[2]}) + p[3]) / w;
    const double v = (point.dot({p[4], p[5], p[6]}) + p[7]) / w;
    if (!(w > 0 && u > -1 && u < width && v > -1 && v < height)) return false;
    const double i = bin_at(w);
    if (!(i > -1 && i < bins)) return false;
    sample = {Taps::at(u, width), Taps::at(v, height), Taps::at(i, bins)};
    return true;
  }
};

}  // namespace dp::lift
