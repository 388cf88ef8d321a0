// Samples voxels from the camera frustum on the CPU. dp_kernels/triton/frustum.py does the same on
// the GPU.
//
// The frustum volume is features x depth, so its trilinear sample factors into a sum over four
// pixels of: bilinear weight x depth interpolated between two bins x that pixel's features.
#pragma once

#include "lift/volume.h"

namespace dp::lift {

enum Spacing { kLid, kUniform, kSid };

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
  const double* projection;  // [B, 3, 4]
  Vec3<double> first, step;  // the centre of the first voxel, and the size of one
  int nx, height, width, bins;
  double near, far;
  Spacing spacing;

  static constexpr double kOutside = -2;
  struct Coordinates {
    double u[kTileVoxels], v[kTileVoxels], bin[kTileVoxels];  // u is kOutside outside the frustum
  };

  // Projects the centre of each voxel of the tile to its pixel (u, v) and its depth bin.
  void locate(const VoxelTile& tile, Coordinates& at) const {
    double p[12];
    std::copy_n(projection + 12 * tile.b, 12, p);
    const Geometry g = *this;
    const double z = first.z + step.z * tile.z, inv_nx = 1. / nx;
    DP_VECTORISE
    for (int i = 0; i < tile.count; ++i) {
      const double row = int((tile.cell[i] + 0.5) * inv_nx), column = tile.cell[i] - row * g.nx;
      const Vec3<double> point{g.first.x + g.step.x * column, g.first.y + g.step.y * row, z};
      const double w = point.dot({p[8], p[9], p[10]}) + p[11], inv_w = 1 / w;
      const double u = (point.dot({p[0], p[1], p[2]}) + p[3]) * inv_w;
      const double v = (point.dot({p[4], p[5], p[6]}) + p[7]) * inv_w;
      const bool seen = (w > 0) & (u > -1) & (u < g.width) & (v > -1) & (v < g.height);
      at.u[i] = seen ? u : kOutside, at.v[i] = v, at.bin[i] = w;
    }

    const auto to_bins = [&](const auto& bin_at) {
      DP_VECTORISE
      for (int i = 0; i < tile.count; ++i) {
        const double bin = at.bin[i] = bin_at(at.bin[i]);
        at.u[i] = (bin > -1) & (bin < g.bins) ? at.u[i] : kOutside;
      }
    };
    if (spacing == kSid) {
      const double scale = bins / log((1 + far) / (1 + near)), inv_near = 1 / (1 + near);
      to_bins([&](double w) { return log((1 + greater(w, 0.)) * inv_near) * scale; });
    } else if (spacing == kLid) {
      const double scale = bins * (bins + 1.) / (far - near);
      to_bins([&](double w) { return sqrt(0.25 + (w - g.near) * scale) - 0.5; });
    } else {
      const double scale = bins / (far - near);
      to_bins([&](double w) { return (w - g.near) * scale; });
    }
  }
};

// A source of voxels that samples them from image features and depth distributions.
template <typename T>
struct Frustum {
  Geometry geometry;
  const T* features;  // [B, H, W, channels], padded
  int64_t channels;
  const T* depth;  // [B, H, W, D]
  int64_t depth_strides[4];
  T *grad_features = nullptr, *grad_depth = nullptr;  // contiguous, with the shapes above

  struct Sample {
    int64_t pixel[4];
    T weight[4];  // the bilinear weight of each pixel
    T scale[4];   // that weight times the pixel's depth distribution at the voxel's bin
    Taps<T> bin;
  };
  using Samples = Sample[kTileVoxels];

  // Removes from the tile the voxels that are outside the frustum, and fills `samples` with the
  // pixels and weights of the others.
  void select(VoxelTile& tile, Samples& samples) const {
    Geometry::Coordinates at;
    geometry.locate(tile, at);
    int kept = 0;
    for (int i = 0; i < tile.count; ++i) {
      if (at.u[i] == Geometry::kOutside) continue;
      const auto u = Taps<T>::at(at.u[i], geometry.width),
                 v = Taps<T>::at(at.v[i], geometry.height);
      const auto bin = Taps<T>::at(at.bin[i], geometry.bins);
      Sample& sample = samples[kept];
      sample.bin = bin;
      DP_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int64_t row = v.index[k / 2], column = u.index[k % 2];
        const T* ray =
            depth + tile.b * depth_strides[0] + row * depth_strides[1] + column * depth_strides[2];
        const T along = bin.weight[0] * ray[bin.index[0] * depth_strides[3]] +
                        bin.weight[1] * ray[bin.index[1] * depth_strides[3]];
        sample.pixel[k] = (tile.b * geometry.height + row) * geometry.width + column;
        sample.weight[k] = v.weight[k / 2] * u.weight[k % 2];
        sample.scale[k] = sample.weight[k] * along;
      }
      tile.cell[kept] = tile.cell[i], tile.slot[kept++] = i;
    }
    tile.count = kept;
  }

  // Writes the features of each voxel of the tile to its row of `rows`.
  void read(const VoxelTile& tile, const Samples& samples, Rows<T>& rows) const {
    for (int i = 0; i < tile.count; ++i) {
      const Sample s = samples[i];
      const T *f0 = features + s.pixel[0] * channels, *f1 = features + s.pixel[1] * channels;
      const T *f2 = features + s.pixel[2] * channels, *f3 = features + s.pixel[3] * channels;
      T* const row = rows[i];
      for (int64_t first = 0; first < channels; first += kPad) {
        DP_VECTORISE
        for (int64_t c = first; c < first + kPad; ++c) {
          row[c] =
              (s.scale[0] * f0[c] + s.scale[1] * f1[c]) + (s.scale[2] * f2[c] + s.scale[3] * f3[c]);
        }
      }
    }
  }

  // Adds the gradients of `read` to grad_features and grad_depth. No other thread may be adding to
  // the same pixels.
  void scatter(const VoxelTile& tile, const Samples& samples, Rows<T>& grads) const {
    for (int i = 0; i < tile.count; ++i) {
      const Sample s = samples[i];
      const T* const grad = grads[i];
      DP_UNROLL
      for (int k = 0; k < 4; ++k) {
        const T* const row = features + s.pixel[k] * channels;
        T* const to = grad_features + s.pixel[k] * channels;
        T dots[kPad] = {};  // a sum per lane, so that no instruction set reorders an addition
        for (int64_t first = 0; first < channels; first += kPad) {
          DP_VECTORISE
          for (int c = 0; c < kPad; ++c) {
            dots[c] += grad[first + c] * row[first + c];
            to[first + c] += s.scale[k] * grad[first + c];
          }
        }
        const T along = s.weight[k] * total<kPad>(dots);
        T* const ray = grad_depth + s.pixel[k] * geometry.bins;
        ray[s.bin.index[0]] += along * s.bin.weight[0];
        ray[s.bin.index[1]] += along * s.bin.weight[1];
      }
    }
  }

 private:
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
