// Samples voxels from the camera frustum on the CPU. dp_kernels/triton/frustum.py does the same on
// the GPU.
//
// The frustum volume is features x depth, so its trilinear sample factors into a sum over four
// pixels of: bilinear weight x depth interpolated between two bins x that pixel's features.
#pragma once

#include "lift/spacing.h"
#include "lift/volume.h"

namespace dp::lift {

// The two taps of a linear interpolation along one axis. A tap outside the axis has a valid index
// and a weight of zero.
template <typename T>
struct Taps {
  int index[2];
  T weight[2];

  // `x` must lie in (-1, size).
  static Taps at(double x, int size) {
    const int low = int(x) - (x < 0);
    const double above = x - low;
    return {{greater(low, 0), lesser(low + 1, size - 1)},
            {T(low >= 0 ? 1 - above : 0), T(low + 1 < size ? above : 0)}};
  }
};

// The cameras, the voxel grid and the depth bins.
struct Geometry {
  const double* projection;              // [B, N, 3, 4]
  Vec3<double> first, step;              // the centre of the first voxel, and the size of one
  int nx, cameras, height, width, bins;  // there are no bins if there is no depth
  double near, far;
  Spacing spacing;
  bool aligns_corners;
  bool is_mean;  // whether a voxel is divided by the number of cameras that see it

  static constexpr double kOutside = -2;
  struct Coordinates {
    double u[kTileVoxels], v[kTileVoxels], bin[kTileVoxels];  // u is kOutside outside the frustum
  };

  // Projects the centre of each voxel of the tile to its pixel (u, v), and leaves its depth in
  // `bin`. Returns whether the camera sees any of them.
  bool project(const VoxelTile& tile, int camera, Coordinates& at) const {
    double p[12];
    std::copy_n(projection + 12 * (tile.b * cameras + camera), 12, p);
    const Geometry g = *this;
    const double z = first.z + step.z * tile.z, inv_nx = 1. / nx;
    int64_t any_seen = 0;
    DP_VECTORISE
    for (int i = 0; i < tile.count; ++i) {
      const double row = int((tile.cell[i] + 0.5) * inv_nx), column = tile.cell[i] - row * g.nx;
      const Vec3<double> point{g.first.x + g.step.x * column, g.first.y + g.step.y * row, z};
      const double w = point.dot({p[8], p[9], p[10]}) + p[11], inv_w = 1 / w;
      const double u = (point.dot({p[0], p[1], p[2]}) + p[3]) * inv_w;
      const double v = (point.dot({p[4], p[5], p[6]}) + p[7]) * inv_w;
      const bool seen =
          (w > 0) & (w < HUGE_VAL) & (u > -1) & (u < g.width) & (v > -1) & (v < g.height);
      at.u[i] = seen ? u : kOutside, at.v[i] = v, at.bin[i] = w, any_seen |= seen;
    }
    return any_seen;
  }

  // Turns the depths that `project` left into bins.
  void find_bins(const VoxelTile& tile, Coordinates& at) const {
    if (!bins) return;
    const Geometry g = *this;
    const double gain = aligns_corners ? 1 : bins / (bins - 1.), shift = aligns_corners ? 0 : 0.5;
    const auto to_bins = [&](const auto& bin_at) {
      DP_VECTORISE
      for (int i = 0; i < tile.count; ++i) {
        const double bin = at.bin[i] = bin_at(at.bin[i]) * gain - shift;
        at.u[i] = (bin > -1) & (bin < g.bins) ? at.u[i] : kOutside;
      }
    };
    const double scale = bin_scale(spacing, bins, near, far);
    if (spacing == kSid) {
      const double inv_near = 1 / (1 + near);
      to_bins([&](double w) { return log((1 + greater(w, 0.)) * inv_near) * scale; });
    } else if (spacing == kLid) {
      to_bins([&](double w) { return sqrt(0.25 + (w - g.near) * scale) - 0.5; });
    } else {
      to_bins([&](double w) { return (w - g.near) * scale; });
    }
  }
};

// A source of voxels that samples them from image features and depth distributions.
template <typename T>
struct Frustum {
  Geometry geometry;
  const T* features;  // [B, N, H, W, channels], padded
  int64_t channels;
  const T* depth;  // [B, N, H, W, D]
  int64_t depth_strides[5];
  T *grad_features = nullptr, *grad_depth = nullptr;  // contiguous, with the shapes above

  // One camera's view of one voxel.
  struct Sample {
    int64_t pixel[4];
    T weight[4];  // the bilinear weight of each pixel
    T scale[4];   // that weight times the pixel's depth distribution at the voxel's bin
    Taps<T> bin;
    int voxel;      // its position in the tile
    bool is_first;  // whether no earlier sample is of the same voxel
  };

  struct Samples {
    std::vector<Sample> list;
    int64_t count = 0;
  };

  // Removes from the tile the voxels that are outside every frustum, and fills `samples` with the
  // pixels and weights of the others.
  void select(VoxelTile& tile, Samples& samples) const {
    int seen_by[kTileVoxels] = {}, position[kTileVoxels];
    bool is_sampled[kTileVoxels] = {};
    samples.count = 0;
    for (int camera = 0; camera < geometry.cameras; ++camera) {
      const bool is_wanted = tile.camera == tile.kAllCameras || tile.camera == camera;
      Geometry::Coordinates at;
      if (!(is_wanted || geometry.is_mean) || !geometry.project(tile, camera, at)) continue;
      for (int i = 0; i < tile.count; ++i) seen_by[i] += at.u[i] != Geometry::kOutside;
      if (!is_wanted) continue;
      geometry.find_bins(tile, at);
      samples.list.resize(greater<size_t>(samples.list.size(), samples.count + kTileVoxels));
      Sample* sample = samples.list.data() + samples.count;
      for (int i = 0; i < tile.count; ++i) {
        if (at.u[i] == Geometry::kOutside) continue;
        describe(*sample, tile.b, camera, at.u[i], at.v[i], at.bin[i]);
        sample->voxel = i, sample++->is_first = !is_sampled[i], is_sampled[i] = true;
      }
      samples.count = sample - samples.list.data();
    }

    int kept = 0;
    for (int i = 0; i < tile.count; ++i) {
      position[i] = kept, tile.cell[kept] = tile.cell[i], tile.slot[kept] = i;
      kept += is_sampled[i];
    }
    for (int64_t i = 0; i < samples.count && (geometry.is_mean || kept < tile.count); ++i) {
      Sample& sample = samples.list[i];
      if (const T count = seen_by[sample.voxel]; geometry.is_mean && count > 1) {
        for (int k = 0; k < 4; ++k) sample.weight[k] /= count, sample.scale[k] /= count;
      }
      sample.voxel = position[sample.voxel];
    }
    tile.count = kept;
  }

  // Writes the features of each voxel of the tile to its row of `rows`.
  void read(const VoxelTile&, const Samples& samples, Rows<T>& rows) const {
    for (int64_t i = 0; i < samples.count; ++i) {
      const Sample s = samples.list[i];
      const T *f0 = features + s.pixel[0] * channels, *f1 = features + s.pixel[1] * channels;
      const T *f2 = features + s.pixel[2] * channels, *f3 = features + s.pixel[3] * channels;
      T* const row = rows[s.voxel];
      const auto write = [&](const auto& combine) {
        for (int64_t first = 0; first < channels; first += kPad) {
          DP_VECTORISE
          for (int64_t c = first; c < first + kPad; ++c) {
            combine(row[c], (s.scale[0] * f0[c] + s.scale[1] * f1[c]) +
                                (s.scale[2] * f2[c] + s.scale[3] * f3[c]));
          }
        }
      };
      s.is_first ? write([](T& to, T x) { to = x; }) : write([](T& to, T x) { to += x; });
    }
  }

  // Adds the gradients of `read` to grad_features and grad_depth. No other thread may be adding to
  // the same pixels.
  void scatter(const VoxelTile&, const Samples& samples, Rows<T>& grads) const {
    for (int64_t i = 0; i < samples.count; ++i) {
      const Sample s = samples.list[i];
      geometry.bins ? scatter<true>(s, grads[s.voxel]) : scatter<false>(s, grads[s.voxel]);
    }
  }

 private:
  void describe(Sample& sample, int64_t b, int camera, double x, double y, double bin_at) const {
    const auto u = Taps<T>::at(x, geometry.width), v = Taps<T>::at(y, geometry.height);
    const auto bin = sample.bin = geometry.bins ? Taps<T>::at(bin_at, geometry.bins) : Taps<T>{};
    const int64_t image = b * geometry.cameras + camera, *const strides = depth_strides;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int64_t row = v.index[k / 2], column = u.index[k % 2];
      sample.pixel[k] = (image * geometry.height + row) * geometry.width + column;
      sample.scale[k] = sample.weight[k] = v.weight[k / 2] * u.weight[k % 2];
      if (!geometry.bins) continue;
      const T* ray =
          depth + b * strides[0] + camera * strides[1] + row * strides[2] + column * strides[3];
      sample.scale[k] *= bin.weight[0] * ray[bin.index[0] * strides[4]] +
                         bin.weight[1] * ray[bin.index[1] * strides[4]];
    }
  }

  template <bool kHasDepth>
  void scatter(const Sample& s, const T* grad) const {
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const T* const row = features + s.pixel[k] * channels;
      T* const to = grad_features + s.pixel[k] * channels;
      T dots[kPad] = {};  // a sum per lane, so that no instruction set reorders an addition
      for (int64_t first = 0; first < channels; first += kPad) {
        DP_VECTORISE
        for (int c = 0; c < kPad; ++c) {
          if (kHasDepth) dots[c] += grad[first + c] * row[first + c];
          to[first + c] += s.scale[k] * grad[first + c];
        }
      }
      if (!kHasDepth) continue;
      const T along = s.weight[k] * total<kPad>(dots);
      T* const ray = grad_depth + s.pixel[k] * geometry.bins;
      ray[s.bin.index[0]] += along * s.bin.weight[0];
      ray[s.bin.index[1]] += along * s.bin.weight[1];
    }
  }

  template <int count>
  static T total(const T (&parts)[count]) {
    if constexpr (count == 1) {
      return parts[0];
    } else {
      T halves[count / 2];
      DP_VECTORISE
      for (int k = 0; k < count / 2; ++k) halves[k] = parts[k] + parts[k + count / 2];
      return total<count / 2>(halves);
    }
  }
};

}  // namespace dp::lift
