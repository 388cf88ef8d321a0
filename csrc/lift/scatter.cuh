// The kernel for the gradients of the features and the depth.
//
// Atomic additions would limit its speed if each voxel added to its own four pixels. So a warp
// first sums its tile's terms for each pixel of the window that they touch, on tensor cores, for 16
// pixels and 8 bins at a time. Every atomic instruction then adds whole 32-byte sectors.
#pragma once

#include "common/atomics.cuh"
#include "lift/tile.cuh"
#include "lift/weight.cuh"

namespace dp::lift::gpu {

constexpr int kPassPixels = 16;
constexpr int kPassBins = 8;
constexpr int kTileTaps = 4 * kWarp;

// The float32 sums of the images' gradients.
struct ImageSums {
  float* features;  // [B, N, H, W, groups], with a group's channels at their `place_in_group`
  float* depth;     // [B, N, H, W, D], or null
};

// Lane g adds column g of a group's four words, and this order makes those additions coalesce.
DP_DEVICE int place_in_group(int channel) {
  return coalesced_place(column_of(channel), word_of(channel));
}

// The indices along one axis that the warp's seen voxels touch.
struct Span {
  int first, count;

  DP_DEVICE Span(float x, bool is_seen, int size) {
    const int low = Taps(x, size).index[0];
    first = ptx::warp_min(is_seen ? low : size);
    count = lesser(2 - ptx::warp_min(is_seen ? -low : 0), size) - first;
  }
};

// The gradient of a tile's voxels at one level, as `unit` times these values.
template <typename T, int kIn>
struct VoxelGradient {
  uint4 by_cell[kIn][kTileRows];
  uint4 by_channel[kIn][kTileRows];  // the transposes
  float unit;
  bool is_finite;  // whether this lane's own voxel's is. If not, its values here are zeros

  template <int kOut>
  DP_DEVICE void compute(const Problem& p, const Upstream& upstream, const Squares& weight, int z,
                         int first) {
    Sums sums = {};
    const auto add_outputs = [&](int first_output) {
      uint4 cells[kTileRows][kOut];
      DP_UNROLL
      for (int row = 0; row < kTileRows; ++row) upstream.load(cells[row], row, first_output);
      DP_UNROLL
      for (int o = 0; o < kOut; ++o) {
        const uint4* squares = weight.at(z, first_output + o, first);
        const auto rows = [&](int row) { return cells[row][o]; };
        DP_UNROLL
        for (int i = 0; i < kIn; ++i)
          add_transposed<T>(sums[i], rows, squares + i * kSquareVectors);
      }
    };
    add_outputs(0);  // apart from the loop, so that no instruction clears the sums
    DP_KEEP_LOOP
    for (int first_output = kOut; first_output < p.output_groups; first_output += kOut) {
      add_outputs(first_output);
    }
    clear_non_finite(sums);
    unit = fit_range<T, kIn * kGroup>(&sums[0][0][0][0]);
    DP_UNROLL
    for (int i = 0; i < kIn; ++i) {
      DP_UNROLL
      for (int row = 0; row < kTileRows; ++row) {
        const float* values = &sums[i][row][0][0];
        by_channel[i][row] =
            vector_of([&](int n) { return ptx::pack<T>(values[2 * n], values[2 * n + 1]); });
        by_cell[i][row] = transposed(by_channel[i][row]);
      }
    }
  }

 private:
  using Sums = float[kIn][kTileRows][2][4];

  // A product would spread a NaN over the whole window, even with a weight of zero. One in the BEV
  // map's gradient reaches all of a voxel's channels, so it is enough to look at one in each lane.
  DP_DEVICE void clear_non_finite(Sums& sums) {
    const auto probe = [&](int k) { return sums[0][k / 2][0][k % 2]; };
    is_finite = true;
    float total = probe(0);
    DP_UNROLL
    for (int k = 1; k < 2 * kTileRows; ++k) total += probe(k);
    if (!__any_sync(kAllLanes, !(fabsf(total) < INFINITY))) return;
    DP_UNROLL
    for (int k = 0; k < 2 * kTileRows; ++k) {
      constexpr unsigned kFirstOfFour = 0x11111111;
      const unsigned finite_lanes = __ballot_sync(kAllLanes, fabsf(probe(k)) < INFINITY);
      if (k == 2 * lane_t() + lane_g() % 2) is_finite = finite_lanes >> lane_g() / 2 & kFirstOfFour;
      if (finite_lanes >> lane_t() & kFirstOfFour) continue;
      DP_UNROLL
      for (int n = 0; n < kIn * 4; ++n) sums[n / 4][k / 2][n / 2 % 2][n % 2 * 2 + k % 2] = 0;
    }
  }
};

// Adds a tile's terms at one level to one image's sums, for kIn groups.
template <typename T, int kIn>
class Scatter {
 public:
  DP_DEVICE Scatter(const Problem& p, const ImageSums& sums, int b, int camera, int first)
      : p_(p),
        image_(p, b, camera, first),
        feature_sums_(sums.features + (p.first_pixel(b, camera) * p.groups + first) * kGroup),
        depth_sums_(sums.depth + p.first_pixel(b, camera) * p.bins),
        summed_bins_(p.depth ? p.bins : 0) {}

  DP_DEVICE void add(const Voxel& own, const VoxelGradient<T, kIn>& grad) const {
    if (own.is_seen && !grad.is_finite) add_nan(own);
    const Span columns(own.u, own.is_seen, p_.width);
    const Span rows(own.v, own.is_seen, p_.height);
    const Span bins(own.bin, own.is_seen, p_.bins);
    Positions at = positions(own);
    // A window with more pixels than the tile has taps is replaced by the list of those taps.
    const bool is_list = columns.count * rows.count > kTileTaps;
    const int pixel_count = is_list ? kTileTaps : columns.count * rows.count;
    const float per_column = ptx::reciprocal(columns.count);
    DP_KEEP_LOOP
    for (int bin = bins.first; bin < bins.first + bins.count; bin += kPassBins) {
      const BinWeights along = bin_weights(own, bin);
      DP_KEEP_LOOP
      for (int done = 0; done < pixel_count; done += kPassPixels) {
        int u[2], v[2];
        if (is_list) {
          list_taps(own, done / kPassPixels, u, v, at);
        } else {
          DP_UNROLL
          for (int h = 0; h < 2; ++h) {
            const int k = done + 8 * h + lane_g();
            const int down = (k + 0.5f) * per_column;
            u[h] = columns.first + k - down * columns.count;
            v[h] = rows.first + down;
          }
        }
        add_pass(u, v, bin, at, along, grad);
      }
    }
  }

 private:
  // Where the voxels in columns 2t and 2t + 1 of each row of cells are seen.
  struct Positions {
    float u[kTileRows][2], v[kTileRows][2];
  };

  // For each row of cells, the weights of a pass's bins in its voxels.
  struct BinWeights {
    uint32_t by_cell[kTileRows], by_bin[kTileRows];
  };

  static DP_DEVICE Positions positions(const Voxel& own) {
    Positions at;
    DP_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      DP_UNROLL
      for (int e = 0; e < 2; ++e) {
        const int owner = (2 * lane_t() + e) * 4 + row;
        at.u[row][e] = __shfl_sync(kAllLanes, own.u, owner);
        at.v[row][e] = __shfl_sync(kAllLanes, own.v, owner);
      }
    }
    return at;
  }

  DP_DEVICE BinWeights bin_weights(const Voxel& own, int first_bin) const {
    BinWeights along;
    const int bin = first_bin + 2 * lane_t();
    DP_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      const float distance = __shfl_sync(kAllLanes, own.bin, row, 4) - bin;
      const float share = p_.is_mean ? __shfl_sync(kAllLanes, own.share, row, 4) : 1;
      const float low = bin < p_.bins ? share * hat(distance) : 0;
      const float high = bin + 1 < p_.bins ? share * hat(distance - 1) : 0;
      along.by_cell[row] = ptx::pack<T>(low, high);
      along.by_bin[row] = ptx::transposed(along.by_cell[row]);
    }
    return along;
  }

  // In a list, a pass takes the upper or the lower taps of one row of cells. Two voxels may list
  // the same pixel, so each pixel must see only the voxel that listed it.
  static DP_DEVICE void list_taps(const Voxel& own, int pass, int (&u)[2], int (&v)[2],
                                  Positions& at) {
    const float owner_u = __shfl_sync(kAllLanes, own.u, pass / 2, 4);
    const float owner_v = __shfl_sync(kAllLanes, own.v, pass / 2, 4);
    DP_UNROLL
    for (int h = 0; h < 2; ++h) {
      u[h] = int(floorf(owner_u)) + h;
      v[h] = int(floorf(owner_v)) + pass % 2;
    }
    DP_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      DP_UNROLL
      for (int e = 0; e < 2; ++e) {
        const bool is_owner = row == pass / 2 && 2 * lane_t() + e == lane_g();
        at.u[row][e] = is_owner ? owner_u : Voxel::kUnseen;
      }
    }
  }

  // Lane (g, t) names pixels g and 8 + g of the pass, which may lie outside the image.
  DP_DEVICE void add_pass(const int (&u)[2], const int (&v)[2], int bin, const Positions& at,
                          const BinWeights& along, const VoxelGradient<T, kIn>& grad) const {
    bool exists[2];
    unsigned pixels[2];
    uint4 features[2][kIn];
    uint32_t rays[2];
    DP_UNROLL
    for (int h = 0; h < 2; ++h) {
      exists[h] = (unsigned(u[h]) < p_.width) & (unsigned(v[h]) < p_.height);
      pixels[h] = exists[h] ? v[h] * p_.width + u[h] : 0;
      const uint4* row = advanced(image_.features, pixels[h], p_.groups * kGroupBytes);
      DP_UNROLL
      for (int i = 0; i < kIn; ++i) features[h][i] = __ldg(row + i * kVectors);
      const unsigned ray = exists[h] ? v[h] * p_.per_row + u[h] * p_.per_column : 0;
      const auto value = [&](int e) -> uint32_t {
        const int index = lesser(bin + 2 * lane_t() + e, p_.bins - 1);
        return __ldg(advanced(image_.depth, ray + index * p_.per_bin, sizeof(T)));
      };
      rays[h] = value(0) | value(1) << 16;
    }
    Rows16 both[kIn];
    DP_UNROLL
    for (int i = 0; i < kIn; ++i) both[i] = Rows16::kept(features[0][i], features[1][i]);

    // For each pixel and voxel, `scales` is the factor on the pixel's features in the voxel, and
    // `terms` is the gradient of the pixel's depth at the voxel's position.
    uint32_t scales[2][kTileRows];
    float terms[kTileRows][4] = {};
    unsigned touched[2] = {};
    DP_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      float depths[4] = {};
      ptx::mma_of_8<T>(depths, rays[0], rays[1], along.by_cell[row]);
      DP_UNROLL
      for (int i = 0; i < kIn; ++i) {
        add_dots<T>(terms[row], both[i], grad.by_cell[i][row]);
      }
      DP_UNROLL
      for (int k = 0; k < 4; ++k) {
        const float weight = hat(at.u[row][k % 2] - u[k / 2]) * hat(at.v[row][k % 2] - v[k / 2]);
        touched[k / 2] |= __float_as_uint(weight);
        depths[k] *= weight;
        terms[row][k] *= weight;
      }
      scales[0][row] = ptx::pack<T>(depths[0], depths[1]);
      scales[1][row] = ptx::pack<T>(depths[2], depths[3]);
    }
    const float depth_unit = grad.unit * fit_range<T, kTileRows * 4>(&terms[0][0]);

    // These products leave lane (g, t) with channel or bin g of pixels 2t and 2t + 1.
    DP_UNROLL
    for (int h = 0; h < 2; ++h) {
      float sums[kIn][2][4] = {};
      float ray[4] = {};
      DP_UNROLL
      for (int row = 0; row < kTileRows; row += 2) {
        const auto term = [&](int r) { return ptx::pack<T>(terms[r][2 * h], terms[r][2 * h + 1]); };
        ptx::mma<T>(ray, {along.by_bin[row], 0, along.by_bin[row + 1], 0}, term(row),
                    term(row + 1));
        DP_UNROLL
        for (int i = 0; i < kIn; ++i) {
          add_by_channel<T>(sums[i][0], sums[i][1], grad.by_channel[i][row],
                            grad.by_channel[i][row + 1], scales[h][row], scales[h][row + 1]);
        }
      }
      const unsigned touching = __ballot_sync(kAllLanes, exists[h] && touched[h]);
      DP_UNROLL
      for (int e = 0; e < 2; ++e) {
        const int first_lane = (2 * lane_t() + e) * 4;
        const unsigned pixel = __shfl_sync(kAllLanes, pixels[h], first_lane);
        if (!(touching >> first_lane & 15)) continue;
        float* row = advanced(feature_sums_, pixel, p_.groups * kGroup * sizeof(float));
        DP_UNROLL
        for (int i = 0; i < kIn; ++i) {
          const auto sum = [&](int n) { return grad.unit * sums[i][n / 2][n % 2 * 2 + e]; };
          add_coalesced(row + i * kGroup, lane_g(), {sum(0), sum(1), sum(2), sum(3)});
        }
        if ((ray[e] != 0) & (bin + lane_g() < summed_bins_)) {
          float* at = advanced(depth_sums_ + (bin + lane_g()), pixel, p_.bins * sizeof(float));
          atomicAdd(at, depth_unit * ray[e]);
        }
      }
    }
  }

  // Adds NaN wherever this lane's voxel would add its gradient.
  DP_DEVICE void add_nan(const Voxel& own) const {
    const Taps across(own.u, p_.width);
    const Taps down(own.v, p_.height);
    const Taps along(own.bin, p_.bins);
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int64_t pixel = down.index[k / 2] * p_.width + across.index[k % 2];
      DP_KEEP_LOOP
      for (int c = 0; c < kIn * kGroup; ++c) {
        atomicAdd(feature_sums_ + pixel * p_.groups * kGroup + c, NAN);
      }
      if (!p_.depth) continue;
      atomicAdd(depth_sums_ + pixel * p_.bins + along.index[0], NAN);
      atomicAdd(depth_sums_ + pixel * p_.bins + along.index[1], NAN);
    }
  }

  const Problem& p_;
  Image<T> image_;
  float *feature_sums_, *depth_sums_;
  int summed_bins_;
};

// `weight` maps outputs to channels. A block takes kIn groups of one patch at every `shares`-th
// level, since a tile next to a camera has so many pixels that it would finish last on its own.
template <typename T, int kIn, int kOut>
__global__ void __launch_bounds__(kThreads, 2)
    image_gradients_kernel(Problem p, const uint4* grad, Squares weight, ImageSums sums,
                           unsigned shares) {
  const unsigned parts = p.groups / kIn;
  const Tile tile(p, blockIdx.x / parts / shares);
  const Upstream upstream(p, tile, grad);
  const int first = blockIdx.x % parts * kIn;
  const int first_level = blockIdx.x / parts % shares;
  for (int camera = 0; camera < p.cameras; ++camera) {
    const Column column(p, tile, camera);
    const Scatter<T, kIn> scatter(p, sums, tile.b, camera, first);
    DP_KEEP_LOOP
    for (int z = first_level; z < p.nz; z += shares) {
      Voxel own;
      if (!column.locate(z, own)) continue;
      VoxelGradient<T, kIn> voxels;
      voxels.template compute<kOut>(p, upstream, weight, z, first);
      scatter.add(own, voxels);
    }
  }
}

}  // namespace dp::lift::gpu
