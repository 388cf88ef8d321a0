// The kernels that sample voxels: the forward pass, and the weight's gradient.
//
// Four lanes gather a voxel straight into the registers from which tensor cores read it. The
// kernels take kIn groups of channels and kOut groups of outputs at a time, which is one or two.
#pragma once

#include "lift/tile.cuh"
#include "lift/weight.cuh"

namespace dp::lift::gpu {

// What an unseen voxel reads in place of the features, so that no load needs a branch.
static __device__ const uint4 kZeros[3 * kVectors] = {};

// Samples the warp's voxels at one level from one camera.
template <typename T, int kIn>
class Sampler {
 public:
  // The four pixels of a voxel, in the order in which they were loaded.
  using Pixels = uint4[kIn][4];

  static DP_DEVICE Image<T> image(const Problem& p, int b, int camera, int first_group) {
    return Image<T>(p, b, camera, first_group + swap());
  }

  DP_DEVICE Sampler(const Problem& p, const Image<T>& image, const Voxel& own)
      : features_(image.features),
        pixel_bytes_(p.groups * kGroupBytes),
        row_bytes_(p.width * pixel_bytes_) {
    const Taps across(own.u, p.width);
    const Taps down(own.v, p.height);
    const Taps along(own.bin, p.bins);
    const float bin_weights[2] = {own.share * along.weight[0], own.share * along.weight[1]};
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const unsigned ray = down.index[k / 2] * p.per_row + across.index[k % 2] * p.per_column;
      const auto term = [&](int e) {
        const uint16_t bits =
            __ldg(advanced(image.depth, ray + along.index[e] * p.per_bin, sizeof(T)));
        return bin_weights[e] * ptx::unpack<T>(bits, 0);
      };
      scales_[k] =
          own.is_seen ? (term(0) + term(1)) * down.weight[k / 2] * across.weight[k % 2] : 0;
    }
    square_ = down.index[0] * row_bytes_ + across.index[0] * pixel_bytes_;
    if (own.is_seen) square_ += kIsSeen;
    if (across.has_second) square_ += kHasRight;
    if (down.has_second) square_ += kHasLower;
  }

  // Starts to load the pixels of one row of cells.
  DP_DEVICE void load(Pixels& pixels, int row) const {
    const unsigned square = __shfl_sync(kAllLanes, square_, row, 4);
    const uint4* at[4];
    at[0] = advanced(square ? features_ : kZeros + kVectors, square & ~kFlags, 1);
    at[1] = advanced(at[0], square & kHasRight, pixel_bytes_ / kHasRight);
    at[2] = advanced(at[0], square & kHasLower, row_bytes_ / kHasLower);
    at[3] = advanced(at[1], square & kHasLower, row_bytes_ / kHasLower);
    DP_UNROLL
    for (int i = 0; i < kIn; ++i) {
      const int step = swap() ? -i * kVectors : i * kVectors;
      DP_UNROLL
      for (int k = 0; k < 4; ++k) pixels[i][k] = __ldg(at[k] + step);
    }
  }

  // Sums the loaded pixels in float32, and writes that row of each group of `voxels`.
  DP_DEVICE void blend(uint4 (&voxels)[kIn][kTileRows], const Pixels& pixels, int row) const {
    float scales[4];
    DP_UNROLL
    for (int k = 0; k < 4; ++k) scales[k] = __shfl_sync(kAllLanes, scales_[k], row, 4);
    uint4 sums[kIn];
    DP_UNROLL
    for (int i = 0; i < kIn; ++i) {
      const auto channel = [&](int n, int e) {
        const auto value = [&](int k) { return ptx::unpack<T>(word(pixels[i][k], n), e); };
        return scales[0] * value(0) + scales[1] * value(1) + scales[2] * value(2) +
               scales[3] * value(3);
      };
      sums[i] = vector_of([&](int n) { return ptx::pack<T>(channel(n, 0), channel(n, 1)); });
    }
    DP_UNROLL
    for (int i = 0; i < kIn; ++i) voxels[i][row] = swap() ? sums[kIn - 1 - i] : sums[i];
  }

 private:
  enum : unsigned { kHasRight = 1, kHasLower = 2, kIsSeen = 4, kFlags = 7 };

  // Neighbouring voxels load their two groups in opposite orders, and so use different banks.
  static DP_DEVICE int swap() { return lane_g() % kIn; }

  const uint4* features_;
  unsigned pixel_bytes_, row_bytes_;
  float scales_[4];
  unsigned
      square_;  // the offset of the voxel's upper left pixel in bytes plus flags, or 0 if unseen
};

// `bev` is [B, Y, X, vectors]. A block takes one patch for kOut groups of outputs.
template <typename T, int kIn, int kOut>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(Problem p, Squares weight, uint4* bev, int vectors) {
  const unsigned parts = p.output_groups / kOut;
  const Tile tile(p, blockIdx.x / parts);
  const int first_output = blockIdx.x % parts * kOut;
  float sums[kOut][2][4][4] = {};
  for (int camera = 0; camera < p.cameras; ++camera) {
    const Column column(p, tile, camera);
    for (int first = 0; first < p.groups; first += kIn) {
      const Image<T> image = Sampler<T, kIn>::image(p, tile.b, camera, first);
      DP_KEEP_LOOP
      for (int z = 0; z < p.nz; ++z) {
        Voxel own;
        if (!column.locate(z, own)) continue;
        const Sampler<T, kIn> sampler(p, image, own);
        uint4 pixels[kTileRows][kIn][4];
        uint4 voxels[kIn][kTileRows];
        DP_UNROLL
        for (int row = 0; row < kTileRows; ++row) sampler.load(pixels[row], row);
        DP_UNROLL
        for (int row = 0; row < kTileRows; ++row) sampler.blend(voxels, pixels[row], row);
        DP_UNROLL
        for (int i = 0; i < kIn; ++i) {
          const uint4* squares = weight.at(z, first + i, first_output);
          DP_UNROLL
          for (int o = 0; o < kOut; ++o) {
            add_by_cell<T>(sums[o], voxels[i], squares + o * kSquareVectors);
          }
        }
      }
    }
  }
  const int first_vector = first_output * kVectors + lane_t();
  uint4* const top = bev + (tile.cell(p, 0) * vectors + first_vector);
  DP_UNROLL
  for (int row = 0; row < kTileRows; ++row) {
    uint4* const cell = advanced(top, row * p.nx, vectors * sizeof(uint4));
    DP_UNROLL
    for (int o = 0; o < kOut; ++o) {
      const uint4 values = rounded<T>(sums[o][row / 2], row % 2);
      if (tile.has_cell(p, row) & (first_vector + o * kVectors < vectors))
        cell[o * kVectors] = values;
    }
  }
}

// The float32 sums of the weight's gradient are squares [Z, groups, output groups]. This is where
// a square keeps the sum of a channel and an output, which is the order of the kernel's registers.
DP_HD int place_in_square(int channel, int output) {
  const int product = word_of(channel) / 2 * 4 + word_of(output);
  const int sum = word_of(channel) % 2 * 2 + output % 2;
  return (product * 4 + sum) * kWarp + column_of(channel) * 4 + output / kVector;
}

// Adds each thread's values to `totals` [kCount, lanes], with one atomic addition for four warps.
template <int kCount>
DP_DEVICE void add_over_block(float* totals, const float* values) {
  __shared__ float parts[kThreads / kWarp][kCount * kWarp];
  __syncthreads();
  DP_UNROLL
  for (int i = 0; i < kCount; ++i) parts[warp_index()][i * kWarp + lane_index()] = values[i];
  __syncthreads();
  DP_UNROLL
  for (int first = 0; first < kCount * kWarp; first += kThreads) {
    const int i = first + threadIdx.x;
    const float sum = parts[0][i] + parts[1][i] + parts[2][i] + parts[3][i];
    if (sum != 0) atomicAdd(totals + i, sum);
  }
}

// A block takes one level of every `shares`-th patch, for kIn x kOut squares.
template <typename T, int kIn, int kOut>
__global__ void __launch_bounds__(kThreads, 2)
    weight_gradient_kernel(Problem p, const uint4* grad, float* totals, unsigned shares) {
  const unsigned inputs = p.groups / kIn;
  const unsigned outputs = p.output_groups / kOut;
  const int first_output = blockIdx.x % outputs * kOut;
  const int first = blockIdx.x / outputs % inputs * kIn;
  const int z = blockIdx.x / outputs / inputs % p.nz;
  float sums[kIn][kOut][2][4][4] = {};
  for (unsigned patch = blockIdx.x / outputs / inputs / p.nz; patch < p.patches; patch += shares) {
    const Tile tile(p, patch);
    DP_KEEP_LOOP
    for (int camera = 0; camera < p.cameras; ++camera) {
      Voxel own;
      if (!Column(p, tile, camera).locate(z, own)) continue;
      const Sampler<T, kIn> sampler(p, Sampler<T, kIn>::image(p, tile.b, camera, first), own);
      const Upstream upstream(p, tile, grad);
      DP_UNROLL
      for (int row = 0; row < kTileRows; row += 2) {
        uint4 pixels[2][kIn][4];
        uint4 voxels[kIn][kTileRows];
        uint4 cells[2][kOut];
        sampler.load(pixels[0], row);
        sampler.load(pixels[1], row + 1);
        sampler.blend(voxels, pixels[0], row);
        upstream.load(cells[0], row, first_output);
        upstream.load(cells[1], row + 1, first_output);
        sampler.blend(voxels, pixels[1], row + 1);
        // The products sum over cells, so both factors are transposed.
        DP_UNROLL
        for (int o = 0; o < kOut; ++o) {
          cells[0][o] = transposed(cells[0][o]);
          cells[1][o] = transposed(cells[1][o]);
        }
        DP_UNROLL
        for (int i = 0; i < kIn; ++i) {
          const uint4 upper = transposed(voxels[i][row]);
          const uint4 lower = transposed(voxels[i][row + 1]);
          DP_UNROLL
          for (int o = 0; o < kOut; ++o) {
            DP_UNROLL
            for (int n = 0; n < 4; ++n) {
              add_by_channel<T>(sums[i][o][0][n], sums[i][o][1][n], upper, lower,
                                word(cells[0][o], n), word(cells[1][o], n));
            }
          }
        }
      }
    }
  }
  DP_UNROLL
  for (int i = 0; i < kIn; ++i) {
    DP_UNROLL
    for (int o = 0; o < kOut; ++o) {
      const int64_t square = (z * p.groups + first + i) * p.output_groups + first_output + o;
      add_over_block<kGroup>(totals + square * kGroup * kGroup, &sums[i][o][0][0][0]);
    }
  }
}

}  // namespace dp::lift::gpu
