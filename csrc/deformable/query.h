// Multi-scale deformable attention for some heads of one query, on the CPU and the GPU.
//
// Samples are handled in chunks. Each sample's four pixels are first found once, across the SIMD
// lanes or a group's threads. The lanes or threads then share out the channels of those pixels.
//
// This header is compiled once for each instruction set, and for CUDA: see simd/for_each_isa.h and
// common/channels.cuh.

namespace dp::deformable::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;

constexpr int kChunk = kGroupSize > 1 ? 16 : 128;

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
};

// A chunk of samples. The four pixels of each are numbered 2 * (is lower) + (is to the right).
template <typename Real>
struct Samples {
  int row[4][kChunk];  // of `value`, or -1 outside the level
  Real scale[4][kChunk];
  Real right[kChunk], down[kChunk];
  Real dots[kChunk][4];  // of each pixel with the result's gradient
  int padding[8];        // which puts a warp's groups on different banks of shared memory
};

// The samples of one query, from `first_head` up to `end_head`.
template <typename Stored>
class Query {
 public:
  using Real = Widened<Stored>;

  // `query` counts through all of the batch, and lies in sample b.
  DP_INLINE Query(const Problem& p, int64_t b, int64_t query, int first_head, int end_head)
      : p_(p),
        value_offset_(b * p.pixels * p.heads * p.channels),
        first_sample_(query * p.heads * p.points),
        result_(static_cast<Stored*>(p.result) + (query * p.heads + first_head) * p.channels),
        begin_(first_head * p.points),
        end_(end_head * p.points) {}

  DP_INLINE void forward(Samples<Real>& s) const {
    each_block<Real, kShortBlock>(p_.channels, [&](auto zeros, int64_t first, int count) {
      const Stored* const value = static_cast<const Stored*>(p_.value) + value_offset_ + first;
      const int64_t channels = p_.channels;
      Stored* result = result_ + first;
      auto sum = zeros;
      int left = p_.points;
      for (int chunk = begin_, size; chunk < end_; chunk += size) {
        size = locate<false>(chunk, s);
        for (int i = 0; i < size; ++i) {
          const auto term = [&](int k) {
            const int row = s.row[k][i];
            return zeros.load_if(row >= 0, value + row * channels, count) * s.scale[k][i];
          };
          sum = sum + (term(0) + term(1) + term(2) + term(3));
          if (--left) continue;
          sum.store(result, count);
          sum = zeros, left = p_.points, result += channels;
        }
      }
    });
  }

  DP_INLINE void backward(Samples<Real>& s, const Sums<Real> grad_value) const {
    for (int chunk = begin_, size; chunk < end_; chunk += size) {
      size = locate<true>(chunk, s);
      each_block<Real, kShortBlock>(p_.channels, [&](auto zeros, int64_t first, int count) {
        const int64_t channels = p_.channels, offset = value_offset_ + first;
        const Stored* const value = static_cast<const Stored*>(p_.value) + offset;
        const Stored* upstream = result_ + (chunk - begin_) / p_.points * channels + first;
        int left = p_.points - chunk % p_.points;
        for (int i = 0; i < size; upstream += channels, left = p_.points) {
          const auto grad = zeros.load(upstream, count);
          for (const int end = i + lesser(left, size - i); i < end; ++i) {
            decltype(zeros) pixels[4];
            DP_UNROLL
            for (int k = 0; k < 4; ++k) {
              const int row = s.row[k][i];
              pixels[k] = zeros.load_if(row >= 0, value + row * channels, count);
            }
            grad.add_dots(pixels, s.dots[i]);
            DP_UNROLL
            for (int k = 0; k < 4; ++k) {
              const int row = s.row[k][i];
              grad_value.add_if(row >= 0, offset + row * channels, grad * s.scale[k][i], count);
            }
          }
        }
      });
      write_gradients(chunk, size, s);
    }
  }

 private:
  // Fills `s` with the samples from `chunk` on, and returns how many there are.
  template <bool kBackward>
  DP_INLINE int locate(int chunk, Samples<Real>& s) const {
    const int size = lesser(end_ - chunk, kChunk);
    const unsigned heads = p_.heads;
    const int *heights = p_.heights + chunk, *widths = p_.widths + chunk;
    const int* first_rows = p_.first_rows + chunk;
    const Real* locations = static_cast<const Real*>(p_.locations) + 2 * (first_sample_ + chunk);
    const Real* weights = static_cast<const Real*>(p_.weights) + first_sample_ + chunk;
    sync_group();
    DP_VECTORISE
    for (int64_t i = group_rank(); i < size; i += kGroupSize) {
      const unsigned height = heights[i], width = widths[i];
      const auto x = Position<Real>::at(locations[2 * i], width);
      const auto y = Position<Real>::at(locations[2 * i + 1], height);
      const Real given = weights[i], weight = first_rows[i] == kInvalid ? Real(NAN) : given;
      DP_UNROLL
      for (int k = 0; k < 4; ++k) {
        const unsigned u = x.low + k % 2, v = y.low + k / 2;
        const int row = first_rows[i] + (v * width + u) * heads;
        s.row[k][i] = row | -int(u >= width) | -int(v >= height);
        s.scale[k][i] = weight * (k / 2 ? y.above : 1 - y.above) * (k % 2 ? x.above : 1 - x.above);
        if (kBackward) s.dots[i][k] = 0;
      }
      if (kBackward) s.right[i] = x.above, s.down[i] = y.above;
    }
    sync_group();
    return size;
  }

  DP_INLINE void write_gradients(int chunk, int size, const Samples<Real>& s) const {
    const int *heights = p_.heights + chunk, *widths = p_.widths + chunk;
    const int64_t first = first_sample_ + chunk;
    const Real* weights = static_cast<const Real*>(p_.weights) + first;
    Real* grad_weights = static_cast<Real*>(p_.grad_weights) + first;
    Real* grad_locations = static_cast<Real*>(p_.grad_locations) + 2 * first;
    sync_group();
    DP_VECTORISE
    for (int64_t i = group_rank(); i < size; i += kGroupSize) {
      const Real a = s.dots[i][0], b = s.dots[i][1], c = s.dots[i][2], d = s.dots[i][3];
      const Real right = s.right[i], down = s.down[i], weight = weights[i];
      const Real upper = a * (1 - right) + b * right, lower = c * (1 - right) + d * right;
      grad_weights[i] = upper * (1 - down) + lower * down;
      grad_locations[2 * i] = weight * widths[i] * ((b - a) * (1 - down) + (d - c) * down);
      grad_locations[2 * i + 1] = weight * heights[i] * (lower - upper);
    }
  }

  const Problem& p_;
  const int64_t value_offset_, first_sample_;
  Stored* const result_;
  const int begin_, end_;
};

}  // namespace dp::deformable::DP_ISA_NAME
