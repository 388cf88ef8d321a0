// The backward pass of a deformable convolution, on one CPU thread.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::deform_conv::DP_ISA_NAME {

// The gradients that come from a block of input channels, which share their groups of weights and
// of offsets. Its copies of the input, the weight and their gradients have the channels last.
template <typename Real>
class BlockGradients {
 public:
  BlockGradients(const Problem& p, const Backward& g)
      : p_(p),
        g_(g),
        outputs_(p.group_outputs()),
        grad_stride_(round_up(outputs_, kPad) + kPad),
        memory_((2 * (p.taps() * outputs_ + p.input_pixels() + kTile) * g.block +
                 kTile * grad_stride_) *
                sizeof(Real)) {}

  // Handles `count` channels from `channel` on, in one part of the batch.
  void run(int64_t channel, int64_t count, int64_t part, int64_t lane) {
    channel_ = channel;
    count_ = count;
    width_ = round_up(count, kPad);
    first_output_ = channel / p_.group_channels() * outputs_;
    const int64_t per_lane = p_.batch * p_.offset_groups * p_.taps() * p_.pixels();
    grad_offset_ = static_cast<Real*>(g_.grad_offset) + 2 * lane * per_lane;
    grad_mask_ = static_cast<Real*>(g_.grad_mask) + lane * per_lane;

    const int64_t in_group = channel % p_.group_channels();
    const int64_t per_tap = outputs_ * width_;
    const int64_t* strides = p_.weight.strides;
    std::fill_n(weights_, p_.taps() * per_tap, Real(0));
    std::fill_n(grad_weights_, p_.taps() * per_tap, Real(0));
    copy_block(p_.weight.at<const Real>(first_output_, in_group, 0), weights_,
               {p_.taps(), strides[2], per_tap}, {outputs_, strides[0], width_},
               {count, strides[1], 1});
    for (int64_t b = part * p_.batch / g_.parts; b < (part + 1) * p_.batch / g_.parts; ++b) {
      run_sample(b);
    }
    if (!g_.wants_weight) return;
    Real* grad_weight = static_cast<Real*>(g_.grad_weight) +
                        (part * p_.outputs + first_output_) * p_.depth() + in_group * p_.taps();
    copy_block(grad_weights_, grad_weight, {count, 1, p_.taps()}, {outputs_, width_, p_.depth()},
               {p_.taps(), per_tap, 1});
  }

 private:
  void run_sample(int64_t b) {
    const int64_t pixels = p_.input_pixels();
    if (count_ < width_) std::fill_n(rows_, pixels * width_, Real(0));
    copy_matrix(p_.input.at<const Real>(b, channel_, 0), rows_,
                {pixels, p_.input.strides[2], width_}, {count_, p_.input.strides[1], 1});
    if (g_.wants_inputs) std::fill_n(grad_rows_, pixels * width_, Real(0));
    for (int64_t i = 0; i < p_.tiles(); ++i) {
      Tile<Real> tile(p_, b, i);
      copy_matrix(p_.result.at<const Real>(b, first_output_, tile.first), grad_,
                  {tile.size, p_.result.strides[2], grad_stride_},
                  {outputs_, p_.result.strides[1], 1});
      for (int64_t tap = 0; tap < p_.taps(); ++tap) run_tap(tile, tap);
    }
    if (!g_.wants_inputs) return;
    copy_matrix(grad_rows_, g_.grad_input.at<Real>(b, channel_, 0),
                {pixels, width_, g_.grad_input.strides[2]}, {count_, 1, g_.grad_input.strides[1]});
  }

  void run_tap(Tile<Real>& tile, int64_t tap) {
    const int64_t start = tap * outputs_ * width_;
    tile.template locate<true>(tap, channel_);
    if (g_.wants_inputs) {
      std::fill_n(grad_columns_, tile.size * width_, Real(0));
      add_product<Real>(
          {grad_, grad_stride_, 1, weights_ + start, grad_columns_, tile.size, outputs_, width_},
          kVectorBytes);
    }
    visit_samples(tile);
    if (g_.wants_inputs) tile.add_gradients(grad_offset_, grad_mask_);
    if (g_.wants_weight) {
      add_product<Real>(
          {grad_, 1, grad_stride_, columns_, grad_weights_ + start, outputs_, tile.size, width_},
          kVectorBytes);
    }
  }

  // Makes the columns again, and scatters their gradient.
  [[gnu::flatten]] void visit_samples(Tile<Real>& tile) const {
    alignas(64) Real discarded[kShortBlock * kLanes<Real>] = {};
    const Sums<Real> sums{grad_rows_, discarded};
    const int64_t width = width_, size = tile.size;
    const bool wants_inputs = g_.wants_inputs;
    const Real *rows = rows_, *grad_columns = grad_columns_;
    Real* columns = columns_;
    each_block<Real, kShortBlock>(width, [&](auto zeros, int64_t first, int count) {
      for (int64_t i = 0; i < size; ++i) {
        const auto sample = tile.samples[i];
        const auto corners = Corners<decltype(zeros)>::load(sample, rows + first, width, count);
        corners.blend(sample).store(columns + i * width + first, count);
        if (!wants_inputs) continue;
        const auto grad = zeros.load(grad_columns + i * width + first, count);
        grad.add_dots(corners.pixels, tile.samples.dots[i]);
        scatter(sample, grad, sums, first, width, count);
      }
    });
  }

  const Problem& p_;
  const Backward& g_;
  const int64_t outputs_, grad_stride_;
  const simd::Scratch memory_;
  Real* const weights_ = memory_.as<Real>();  // [taps, outputs, width]
  Real* const grad_weights_ = weights_ + p_.taps() * outputs_ * g_.block;
  Real* const rows_ = grad_weights_ + p_.taps() * outputs_ * g_.block;  // [H·W, width]
  Real* const grad_rows_ = rows_ + p_.input_pixels() * g_.block;
  Real* const columns_ = grad_rows_ + p_.input_pixels() * g_.block;  // [kTile, width], for one tap
  Real* const grad_columns_ = columns_ + kTile * g_.block;
  Real* const grad_ = grad_columns_ + kTile * g_.block;  // [kTile, outputs], of the result

  int64_t channel_ = 0, count_ = 0, width_ = 0, first_output_ = 0;
  Real *grad_offset_ = nullptr, *grad_mask_ = nullptr;
};

template <typename Real>
void differentiate(const Problem& p, const Backward& g, Tasks& tasks) {
  BlockGradients<Real> gradients(p, g);
  const int64_t per_offset = p.channels / p.offset_groups;
  const int64_t blocks = ceil_div(per_offset, g.block);
  for (int64_t task; tasks.take(task);) {
    const int64_t lane = task % g.lanes;
    const int64_t start = task / g.lanes % p.offset_groups * per_offset;
    const int64_t part = task / g.lanes / p.offset_groups;
    const int64_t end = start + lesser((lane + 1) * blocks / g.lanes * g.block, per_offset);
    for (int64_t channel = start + lane * blocks / g.lanes * g.block, count; channel < end;
         channel += count) {
      count = lesser(lesser(p.run_from(channel), g.block), end - channel);
      gradients.run(channel, count, part, lane);
    }
  }
}

}  // namespace dp::deform_conv::DP_ISA_NAME
