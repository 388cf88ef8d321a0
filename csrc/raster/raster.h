// The pillar rasteriser: each pixel takes the features of the nearest box on its ray.
#pragma once

#include "common/geometry.h"

namespace dp::raster {

// Narrows [enter, leave] to where origin + t * direction lies within +-half.
DP_HD void clip_slab(double origin, double direction, double half, double& enter, double& leave) {
  if (direction == 0) {
    if (fabs(origin) > half) leave = -HUGE_VAL;
    return;
  }
  const double inverse = 1 / direction, middle = -origin * inverse, reach = half * fabs(inverse);
  enter = greater(enter, middle - reach);
  leave = lesser(leave, middle + reach);
}

// Where the ray enters the box: 0 if it starts inside, and infinity if it misses.
DP_HD double entry_distance(const Box<double>& box, Vec3<double> eye, Vec3<double> direction) {
  const Vec3<double> aside = (box.center - eye).cross(direction);
  const bool near = aside.dot(aside) <= box.half.dot(box.half) * direction.dot(direction);
  if (!near || !box.has_volume) return HUGE_VAL;
  const Vec3<double> o = box.local_point(eye), d = box.local_direction(direction);
  double enter = 0, leave = HUGE_VAL;
  clip_slab(o.x, d.x, box.half.x, enter, leave);
  clip_slab(o.y, d.y, box.half.y, enter, leave);
  clip_slab(o.z, d.z, box.half.z, enter, leave);
  return enter < leave ? enter : HUGE_VAL;
}

// Work item: the nearest box at one pixel, and its depth.
template <typename T>
struct NearestBox {
  const Box<double>* boxes;
  const Pinhole<double>* cameras;
  int64_t count, height, width;
  int64_t* index;
  T* depth;

  DP_HD void operator()(int64_t i) const {
    const int64_t b = i / (height * width), pixel = i % (height * width);
    const Vec3<double> direction = cameras[b].direction(pixel % width, pixel / width);
    double nearest = HUGE_VAL;
    int64_t winner = -1;
    for (int64_t n = 0; n < count; ++n) {
      const double t = entry_distance(boxes[b * count + n], cameras[b].eye, direction);
      if (t < nearest) nearest = t, winner = n;
    }
    index[i] = winner;
    depth[i] = winner < 0 ? T(0) : T(nearest);
  }
};

// Work item for `each_row`: copies one pixel's features from a table whose first row holds the
// background's.
template <typename T>
struct CopyFeatures {
  const T* table;
  const int64_t* index;
  int64_t rows, pixels, channels;
  T* image;

  DP_HD void operator()(int64_t i, int lane, int lanes) const {
    const T* source = table + (i / pixels * rows + index[i] + 1) * channels;
    for (int64_t c = lane; c < channels; c += lanes) image[i * channels + c] = source[c];
  }
};

// Work item for `each_row`: adds the gradients of one run of pixels into a table that this run
// owns. No two items share memory, so the sum needs no atomics and is deterministic.
template <typename T>
struct SumGradients {
  const T* grad;
  const int64_t* index;
  int64_t rows, pixels, channels, run, runs;
  T* tables;

  DP_HD void operator()(int64_t i, int lane, int lanes) const {
    const int64_t first = i / runs * pixels, begin = first + i % runs * run;
    for (int64_t p = begin; p < lesser(begin + run, first + pixels); ++p) {
      T* sum = tables + (i * rows + clamp<int64_t>(index[p] + 1, 0, rows - 1)) * channels;
      for (int64_t c = lane; c < channels; c += lanes) sum[c] += grad[p * channels + c];
    }
  }
};

}  // namespace dp::raster
