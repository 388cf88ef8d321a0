// What one camera contributes to one point of an anchor, and its gradients, on the CPU and the GPU.
//
// This header is compiled once for each instruction set, and for CUDA: see simd/for_each_isa.h and
// deformable/sample.cuh.

namespace dp::aggregation::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;
using namespace deformable::DP_ISA_NAME;

template <typename Stored, typename Real = Widened<Stored>>
class View {
 public:
  // `anchor` counts through all of the batch, and lies in sample b.
  DP_INLINE View(const Problem& p, int64_t b, int64_t anchor, int point, int camera)
      : p_(p),
        anchor_(anchor),
        index_((anchor * p.points + point) * p.cameras + camera),
        map_offset_((b * p.cameras + camera) * p.pixels * p.channels()),
        location_{static_cast<const Real*>(p.locations)[2 * index_],
                  static_cast<const Real*>(p.locations)[2 * index_ + 1]} {}

  DP_INLINE bool is_seen() const {
    return (location_[0] > 0) & (location_[0] < 1) & (location_[1] > 0) & (location_[1] < 1);
  }

  // The sample on a level, with a weight of 1. Its rows are the camera's pixels.
  DP_INLINE Sample<Real> sample(int level) const {
    const int* entry = p_.table + level;
    return Sample<Real>::at(location_, 1, entry[0], entry[p_.levels], 1, entry[2 * p_.levels]);
  }

  DP_INLINE Real weight(int level, int group) const {
    return static_cast<const Real*>(p_.weights)[(index_ * p_.levels + level) * p_.groups + group];
  }

  // Loads `count` channels from `channel` on.
  template <typename Block>
  DP_INLINE Corners<Block> corners(const Sample<Real>& sample, int64_t channel, int count) const {
    const Stored* rows = static_cast<const Stored*>(p_.features) + map_offset_ + channel;
    return Corners<Block>::load(sample, rows, p_.channels(), count);
  }

  // Writes the gradients of the location and the weights, and adds to that of the features.
  DP_INLINE void backward(const Sums<Real>& grad_features) const {
    const int weights = p_.levels * p_.groups;
    Real* grad_weights = static_cast<Real*>(p_.grad_weights) + index_ * weights;
    Real grad_location[2] = {};
    if (is_seen()) {
      for (int level = 0; level < p_.levels; ++level) {
        level_backward(level, grad_features, grad_location, grad_weights + level * p_.groups);
      }
    } else {
      for (int i = group_rank(); i < weights; i += kGroupSize) grad_weights[i] = 0;
    }
    DP_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      const Real total = group_sum(grad_location[axis]);
      if (group_rank() == 0) static_cast<Real*>(p_.grad_locations)[2 * index_ + axis] = total;
    }
  }

 private:
  // Adds this thread's part of the location's gradient to `grad_location`.
  DP_INLINE void level_backward(int level, const Sums<Real>& grad_features,
                                Real (&grad_location)[2], Real* grad_weights) const {
    const Sample<Real> s = sample(level);
    const Stored* upstream = static_cast<const Stored*>(p_.result) + anchor_ * p_.channels();
    for (int group = 0; group < p_.groups; ++group) {
      const Real scale = weight(level, group);
      Real dots[4] = {};
      each_block<Real, kShortBlock>(p_.width, [&](auto zeros, int64_t first, int count) {
        const int64_t channel = group * p_.width + first;
        const auto grad = zeros.load(upstream + channel, count);
        grad.add_dots(corners<decltype(zeros)>(s, channel, count).pixels, dots);
        scatter(s, grad * scale, grad_features, map_offset_ + channel, p_.channels(), count);
      });
      Real slope[2], grad_weight;
      write_gradients(dots, s.x.above, s.y.above, scale, s.height, s.width, slope, &grad_weight);
      grad_location[0] += slope[0];
      grad_location[1] += slope[1];
      grad_weight = group_sum(grad_weight);
      if (group_rank() == 0) grad_weights[group] = grad_weight;
    }
  }

  const Problem& p_;
  const int64_t anchor_, index_, map_offset_;
  const Real location_[2];
};

}  // namespace dp::aggregation::DP_ISA_NAME
