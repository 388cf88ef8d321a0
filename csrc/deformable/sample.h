// One bilinear sample and its gradients, on the CPU and the GPU. Deformable attention, aggregation
// and convolution share it.
//
// This header is compiled once for each instruction set, and for CUDA: see simd/for_each_isa.h and
// common/channels.cuh.

namespace dp::deformable::DP_ISA_NAME {

// A position along one axis of a level: the pixel at or before it, and the fraction beyond that.
template <typename Real>
struct Position {
  int low;
  Real above;

  // The fraction is rounded once, after the whole pixels have been taken off, so it is as accurate
  // on a large map as on a small one. A location that is far off or not finite touches no pixel.
  static DP_INLINE Position at(Real location, int size) {
    const Real n = size, near = clamp<Real>(location, -2, 3);  // NaN becomes -2
    const Real low = std::floor(std::fma(near, n, Real(-0.5)));
    const Real above = std::fma(near, n, Real(-0.5) - low);
    const Real borrowed = lesser<Real>(std::floor(above), 0);  // -1 if `low` was rounded up
    return {int(low + borrowed), above - borrowed};
  }

  // The position `offset` pixels from pixel `start`. The two are never added as floats, so this too
  // is as accurate on a large map as on a small one.
  static DP_INLINE Position shifted(int start, Real offset) {
    const Real near = clamp<Real>(offset, -4 * kMaxSide, 4 * kMaxSide);  // NaN is far off too
    const Real whole = std::floor(near);
    return {start + int(whole), near - whole};
  }
};

// A sample's four pixels are numbered 2 * (is lower) + (is to the right).
template <typename Real>
struct Sample {
  Position<Real> x, y;
  Real weight;
  unsigned height, width, heads;
  int first_row;

  static DP_INLINE Sample at(const Real* location, Real weight, unsigned height, unsigned width,
                             unsigned heads, int first_row) {
    const auto x = Position<Real>::at(location[0], width);
    const auto y = Position<Real>::at(location[1], height);
    return {x, y, first_row == kInvalid ? Real(NAN) : weight, height, width, heads, first_row};
  }

  // Pixel k's row of `value`, or -1 outside the level.
  DP_INLINE int row(int k) const {
    const unsigned u = x.low + k % 2, v = y.low + k / 2;
    return int(first_row + (v * width + u) * heads) | -int(u >= width) | -int(v >= height);
  }

  DP_INLINE Real scale(int k) const {
    return weight * (k / 2 ? y.above : 1 - y.above) * (k % 2 ? x.above : 1 - x.above);
  }
};

// `dots` are those of the sample's four pixels with the result's gradient.
template <typename Real>
DP_INLINE void write_gradients(const Real (&dots)[4], Real right, Real down, Real weight,
                               int height, int width, Real* grad_location, Real* grad_weight) {
  const Real a = dots[0], b = dots[1], c = dots[2], d = dots[3];
  const Real upper = a * (1 - right) + b * right, lower = c * (1 - right) + d * right;
  *grad_weight = upper * (1 - down) + lower * down;
  grad_location[0] = weight * width * ((b - a) * (1 - down) + (d - c) * down);
  grad_location[1] = weight * height * (lower - upper);
}

}  // namespace dp::deformable::DP_ISA_NAME
