// How the lift's CUDA kernels divide the grid, and where a camera sees its voxels.
//
// A warp works alone on a tile of 8 x 4 cells, with no shared memory or barrier. Lane (g, t)
// locates the voxels of the cell in column g and row t. A thread block's four tiles make a patch.
#pragma once

#include "common/fragments.cuh"
#include "lift/spacing.h"

namespace dp::lift::gpu {

constexpr int kTileColumns = 8;
constexpr int kTileRows = 4;
constexpr int kPatchColumns = 2 * kTileColumns;
constexpr int kPatchRows = 2 * kTileRows;
constexpr int kThreads = 4 * kWarp;

static __device__ const uint16_t kOnes[2] = {0x3f80, 0x3c00};  // in bfloat16 and in float16

struct Problem {
  const uint4* features;    // [B, N, H, W, groups], with 32 channels in a group
  const uint16_t* depth;    // [B, N, H, W, D] with the strides below, or null
  const float* projection;  // [B, N, 3, 4]
  int64_t per_sample, per_camera;
  unsigned per_row, per_column, per_bin;
  int cameras, height, width;
  int bins;  // 1 if there is no depth
  int groups, output_groups;
  int nx, ny, nz;
  unsigned patches_across, patches_down, patches;  // the last counts through the batch
  Vec3<float> first, step;                         // the first voxel's centre, and a voxel's size
  Spacing spacing;
  float near, scale;  // see `bin_scale`
  float gain, shift;  // which turn an aligned bin into one without `align_corners`
  bool is_mean;       // whether a voxel is divided by the number of cameras that see it

  DP_DEVICE int64_t first_pixel(int b, int camera) const {
    return (int64_t(b) * cameras + camera) * (height * width);
  }
};

// One camera's view of one sample.
template <typename T>
struct Image {
  const uint4* features;  // this lane's vector of the first pixel, from some group on
  const uint16_t* depth;  // without a depth, every pixel reads the same 1

  DP_DEVICE Image(const Problem& p, int b, int camera, int first_group)
      : features(p.features + (p.first_pixel(b, camera) * p.groups + first_group) * kVectors +
                 lane_t()),
        depth(p.depth ? p.depth + (b * p.per_sample + camera * p.per_camera) : kOnes + kIsHalf<T>) {
    keep(features);
    keep(depth);
  }
};

// The tile of this thread's warp in a patch.
struct Tile {
  int b;
  int x;  // of this lane's cells
  int top;

  DP_DEVICE Tile(const Problem& p, unsigned patch) {
    const unsigned row = patch / p.patches_across;
    b = row / p.patches_down;
    x = (patch - row * p.patches_across) * kPatchColumns + warp_index() % 2 * kTileColumns +
        lane_g();
    top = (row - b * p.patches_down) * kPatchRows + warp_index() / 2 * kTileRows;
  }

  DP_DEVICE bool has_cell(const Problem& p, int row) const {
    return (x < p.nx) & (top + row < p.ny);
  }

  // The index of a cell in the whole batch.
  DP_DEVICE int64_t cell(const Problem& p, int row) const {
    return (int64_t(b) * p.ny + top) * p.nx + (x + row * p.nx);
  }
};

// A tile's cells in the gradient [B, Y, X, output groups] of the BEV map.
class Upstream {
 public:
  DP_DEVICE Upstream(const Problem& p, const Tile& tile, const uint4* grad)
      : p_(p), tile_(tile), top_(grad + tile.cell(p, 0) * p.output_groups * kVectors + lane_t()) {}

  // Loads kOut groups of one row of cells, from group `first` on.
  template <int kOut>
  DP_DEVICE void load(uint4 (&groups)[kOut], int row, int first) const {
    const uint4* at =
        advanced(top_ + first * kVectors, row * p_.nx, p_.output_groups * kGroupBytes);
    DP_UNROLL
    for (int o = 0; o < kOut; ++o) {
      groups[o] = tile_.has_cell(p_, row) ? __ldg(at + o * kVectors) : uint4{};
    }
  }

 private:
  const Problem& p_;
  const Tile& tile_;
  const uint4* top_;
};

// The weight that linear interpolation gives to a tap at this distance.
DP_DEVICE float hat(float distance) { return __saturatef(1 - fabsf(distance)); }

// Where a camera sees a voxel.
struct Voxel {
  static constexpr float kUnseen = -1;  // a position at which no tap has any weight

  float u, v, bin;
  float share;  // the factor on this camera's sample
  bool is_seen;
};

// The voxels of this lane's cell, as one camera sees them.
class Column {
 public:
  DP_DEVICE Column(const Problem& p, const Tile& tile, int camera) : p_(p), tile_(tile) {
    const float* matrix = p.projection + (int64_t(tile.b) * p.cameras + camera) * 12;
    const float x = p.first.x + tile.x * p.step.x;
    const float y = p.first.y + (tile.top + lane_t()) * p.step.y;
    DP_UNROLL
    for (int k = 0; k < 3; ++k) {
      const float* row = matrix + 4 * k;
      start_[k] =
          __ldg(row) * x + __ldg(row + 1) * y + (__ldg(row + 2) * p.first.z + __ldg(row + 3));
      step_[k] = __ldg(row + 2) * p.step.z;
    }
    if (!tile.has_cell(p, lane_t())) start_[2] = NAN;
  }

  // Returns false if the camera sees none of the warp's voxels at this level.
  DP_DEVICE bool locate(int z, Voxel& voxel) const {
    if (!__any_sync(kAllLanes, is_in_image(z))) return false;
    const float bin = p_.depth ? bin_at(at(2, z)) * p_.gain - p_.shift : 0;
    voxel.is_seen = is_in_image(z) & (bin > -1) & (bin < p_.bins);
    if (!__any_sync(kAllLanes, voxel.is_seen)) return false;
    const float inverse = ptx::reciprocal(at(2, z));
    voxel.u = voxel.is_seen ? at(0, z) * inverse : Voxel::kUnseen;
    voxel.v = voxel.is_seen ? at(1, z) * inverse : Voxel::kUnseen;
    voxel.bin = voxel.is_seen ? bin : Voxel::kUnseen;
    voxel.share = p_.is_mean ? share(z) : 1;
    return true;
  }

 private:
  // Coordinate k of (u w, v w, w).
  DP_DEVICE float at(int k, int z) const { return start_[k] + z * step_[k]; }

  // It does not divide, so a voxel that lies exactly on a border is outside.
  DP_DEVICE bool is_in_image(int z) const {
    const float w = at(2, z);
    const bool has_column = (at(0, z) > -w) & (at(0, z) < w * p_.width);
    const bool has_row = (at(1, z) > -w) & (at(1, z) < w * p_.height);
    return has_column & has_row & (w < INFINITY);
  }

  // Returns NaN where the spacing's formula has no real value.
  DP_DEVICE float bin_at(float w) const {
    if (p_.spacing == kSid) return __logf((1 + w) * ptx::reciprocal(1 + p_.near)) * p_.scale;
    const float linear = (w - p_.near) * p_.scale;
    if (p_.spacing == kUniform) return linear;
    const float square = 0.25f + linear;
    return square * ptx::rsqrt(square + 1e-30f) - 0.5f;
  }

  DP_DEVICE float share(int z) const {
    float count = 0;
    DP_KEEP_LOOP
    for (int camera = 0; camera < p_.cameras; ++camera) {
      if (Column(p_, tile_, camera).is_in_image(z)) ++count;
    }
    return ptx::reciprocal(fmaxf(count, 1));
  }

  const Problem& p_;
  const Tile& tile_;
  float start_[3], step_[3];
};

// The two taps of a linear interpolation. If only one exists, the second is the same again with a
// weight of zero, so a value that is not finite reaches no voxel that does not touch it.
struct Taps {
  unsigned index[2];
  float weight[2];
  bool has_second;

  DP_DEVICE Taps(float x, unsigned size) {
    index[0] = lesser(__float2uint_rz(x), size - 1);  // which is 0 for a negative x
    const float distance = x - index[0];
    has_second = (distance > 0) & (index[0] != size - 1);
    index[1] = has_second ? index[0] + 1 : index[0];
    weight[0] = hat(distance);
    weight[1] = has_second ? distance : 0;
  }
};

}  // namespace dp::lift::gpu
