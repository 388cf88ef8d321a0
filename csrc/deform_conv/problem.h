// A deformable convolution, as the CPU's kernels see it. dp_kernels/deform_conv.py has the
// signatures.
//
// The columns are the matrix of samples, with a row for each output pixel and a column for each tap
// and input channel. The kernels make a tile of them at a time, and multiply it while it is cached.
#pragma once

#include "common/matmul.h"
#include "deformable/levels.h"

namespace dp::deform_conv {

constexpr int64_t kTile = 96;   // the most output pixels in a tile
constexpr int64_t kPanel = 64;  // the width at which `add_product` is fastest

// The convolution along the rows or along the columns.
struct Axis {
  int64_t inputs, outputs, taps, stride, padding, dilation;
};

// A tensor of three axes, with any strides.
struct Strided {
  void* data;
  int64_t strides[3];

  template <typename T>
  T* at(int64_t i, int64_t j, int64_t k) const {
    return static_cast<T*>(data) + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

struct Problem {
  ScalarType dtype;
  int64_t batch, channels, outputs, groups, offset_groups;
  Axis y, x;
  Strided input;              // [B, C, H·W]
  Strided weight;             // [O, C / groups, taps]
  Strided result;             // [B, O, Ho·Wo] or, in the backward pass, its gradient
  const void *offset, *mask;  // contiguous. There may be no mask

  int64_t taps() const { return y.taps * x.taps; }
  int64_t input_pixels() const { return y.inputs * x.inputs; }
  int64_t pixels() const { return y.outputs * x.outputs; }
  int64_t tiles() const { return ceil_div(pixels(), kTile); }
  int64_t group_channels() const { return channels / groups; }
  int64_t group_outputs() const { return outputs / groups; }
  int64_t depth() const { return taps() * group_channels(); }
  int64_t panels() const { return ceil_div(group_outputs(), kPanel); }  // of one group

  // How many channels from `channel` on share its group of weights and its group of offsets.
  int64_t run_from(int64_t channel) const {
    const int64_t per_offset = channels / offset_groups;
    return lesser(group_channels() - channel % group_channels(), per_offset - channel % per_offset);
  }
};

// The forward pass of some consecutive samples.
struct Forward {
  int64_t first_sample, samples;
  void* rows;     // their input, as [samples, H·W, C]
  void* weights;  // each group's panels, each as [depth, its padded width]
  const void* bias;
};

// The backward pass. A task takes one of `parts` ranges of the batch, and one of `lanes` ranges of
// an offset group's channels, so no two add to the same number.
struct Backward {
  int64_t block;  // the most channels that a task works on at once
  int64_t parts, lanes;
  bool wants_inputs, wants_weight;
  Strided grad_input;
  void *grad_offset, *grad_mask;  // one of each for every lane, which start as zeros
  void* grad_weight;              // one for every part
};

}  // namespace dp::deform_conv
