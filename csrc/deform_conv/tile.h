// The output pixels of one tile, and where each samples the input.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::deform_conv::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;
using namespace deformable::DP_ISA_NAME;

// Copies a matrix. The target's stride must be 1 along one of the axes.
template <typename Real>
[[gnu::noinline]] void copy_matrix(const Real* from, Real* to, CopyAxis a, CopyAxis b) {
  if (b.to != 1) std::swap(a, b);
  copy_block(from, to, {1, 0, 0}, a, b);
}

template <typename Real>
class Tile {
 public:
  Tile(const Problem& p, int64_t b, int64_t tile)
      : first(tile * kTile), size(lesser(p.pixels() - first, kTile)), p_(p), b_(b) {
    int64_t row = first / p.x.outputs;
    int64_t column = first % p.x.outputs;
    for (int64_t i = 0; i < size; ++i) {
      tops_[i] = row * p.y.stride - p.y.padding;
      lefts_[i] = column * p.x.stride - p.x.padding;
      ones_[i] = 1;
      if (++column == p.x.outputs) {
        column = 0;
        ++row;
      }
    }
  }

  // Fills `samples` with those of one tap, for the channels that share their offsets with
  // `channel`.
  template <bool kBackward>
  void locate(int64_t tap, int64_t channel) {
    const int64_t offset_group = channel / (p_.channels / p_.offset_groups);
    plane_ = (b_ * p_.offset_groups + offset_group) * p_.taps() + tap;
    const Real* downs = static_cast<const Real*>(p_.offset) + 2 * plane_ * p_.pixels() + first;
    const Real* rights = downs + p_.pixels();
    const Real* scales = mask();
    const int tap_y = tap / p_.x.taps * p_.y.dilation;
    const int tap_x = tap % p_.x.taps * p_.x.dilation;
    const unsigned height = p_.y.inputs, width = p_.x.inputs;
    const int64_t count = size;
    DP_VECTORISE
    for (int64_t i = 0; i < count; ++i) {
      const auto x = Position<Real>::shifted(lefts_[i] + tap_x, rights[i]);
      const auto y = Position<Real>::shifted(tops_[i] + tap_y, downs[i]);
      samples.template set<kBackward>(i, {x, y, scales[i], height, width, 1, 0});
    }
  }

  // Adds what the samples' dots give to the gradients of the offset and the mask.
  void add_gradients(Real* grad_offset, Real* grad_mask) const {
    Real* downs = grad_offset + 2 * plane_ * p_.pixels() + first;
    Real* rights = downs + p_.pixels();
    Real* masks = grad_mask + plane_ * p_.pixels() + first;
    const Real* scales = mask();
    const int64_t count = size;
    DP_VECTORISE
    for (int64_t i = 0; i < count; ++i) {
      Real slope[2], value;
      write_gradients(samples.dots[i], samples.right[i], samples.down[i], scales[i], 1, 1, slope,
                      &value);
      rights[i] += slope[0];
      downs[i] += slope[1];
      masks[i] += value;
    }
  }

  const int64_t first, size;
  alignas(64) Located<Real, kTile> samples;

 private:
  const Real* mask() const {
    return p_.mask ? static_cast<const Real*>(p_.mask) + plane_ * p_.pixels() + first : ones_;
  }

  const Problem& p_;
  const int64_t b_;
  int64_t plane_ = 0;               // of the mask, for the tap that was located last
  int tops_[kTile], lefts_[kTile];  // the input pixel of each output pixel's first tap
  Real ones_[kTile];
};

}  // namespace dp::deform_conv::DP_ISA_NAME
