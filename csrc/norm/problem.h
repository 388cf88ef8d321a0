// Describes one call of group normalisation to the CPU kernels, and divides it into tasks.
#pragma once

#include "simd/launch.h"

namespace dp::norm {

// A slab is a contiguous part of the tensor that can be normalised without the rest: one group of
// one sample if the tensor is channels-first, and one sample if it is channels-last. A tile is a
// range of a slab's pixels, in all its channels. Tiles depend on the shape alone, so no sum depends
// on the number of threads.
struct Layout {
  bool channels_first;
  int64_t slabs, channels, pixels;  // `channels` counts those of one slab.
  int64_t group_channels;

  // A tile is short enough to be summed in float32.
  int64_t tile_pixels = channels_first ? 4096 : greater<int64_t>(128, 1024 / channels * 8);
  int64_t tiles = ceil_div(pixels, tile_pixels);
  int64_t padded_channels = round_up(channels, 16);  // Any vector's lanes divide this.

  int64_t pixels_in(int64_t tile) const { return lesser(tile_pixels, pixels - tile * tile_pixels); }
};

// The rows of the statistics, which dp_kernels/norm.py describes.
enum Statistic { kCenter, kGain, kOffset, kMeanError, kRstd, kCenteredSum, kStatistics };

// The three passes over a slab, in order, and then all of them together.
enum Passes { kSum, kReduce, kWrite, kAllPasses };

// The pointers without a type are to `dtype`, or where noted to T, the type that it is computed in.
struct Problem {
  ScalarType dtype;
  Layout layout;
  bool silu;
  const void* x;
  void* stats;  // [kStatistics, batch, channels] of T.
  // [batch, channels] of T. They include the scale and shift, and so differ between samples.
  const void *weight = nullptr, *bias = nullptr;
  const void* input_bias = nullptr;  // [batch, channels] of T, or null if there is none.

  double eps = 0;
  void* y = nullptr;

  const void* grad_y = nullptr;
  void* grad_x = nullptr;
  void *grad_weight = nullptr, *grad_bias = nullptr;  // [batch, channels] of T.
  void* grad_input_bias = nullptr;                    // The same, if there is an input bias.
  // [batch, groups, 2] holds a group's part in the gradient of x, as a line in the deviation from
  // the mean: its slope, and its value at the mean.
  double* group_terms = nullptr;

  int64_t prefetch_distance = 0;  // In values, or 0 for no prefetching.

  // [slabs, tiles, kPartials, padded_channels] of T holds the sums over each tile.
  static constexpr int64_t kPartials = 3;
  void* partials = nullptr;

  // For its mean and variance, a channels-first group can be treated as one long channel, unless
  // its channels have biases.
  Layout layout_for_statistics() const {
    if (!layout.channels_first || input_bias) return layout;
    return {true, layout.slabs, 1, layout.channels * layout.pixels, 1};
  }
};

}  // namespace dp::norm
