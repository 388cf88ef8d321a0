// Multi-scale deformable attention for some heads of one query, on the CPU.
//
// Samples are handled in chunks. Each sample's four pixels are first found once, across the SIMD
// lanes. The lanes then share out the channels of those pixels.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::deformable::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;

constexpr int kChunk = 128;

template <typename Real>
struct Samples {
  int row[4][kChunk];  // of `value`, or -1 outside the level
  Real scale[4][kChunk];
  Real right[kChunk], down[kChunk];
  Real dots[kChunk][4];  // of each pixel with the result's gradient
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
      finish(chunk, size, s);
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
    DP_VECTORISE
    for (int64_t i = 0; i < size; ++i) {
      const auto sample = Sample<Real>::at(locations + 2 * i, weights[i], heights[i], widths[i],
                                           heads, first_rows[i]);
      DP_UNROLL
      for (int k = 0; k < 4; ++k) {
        s.row[k][i] = sample.row(k), s.scale[k][i] = sample.scale(k);
        if (kBackward) s.dots[i][k] = 0;
      }
      if (kBackward) s.right[i] = sample.x.above, s.down[i] = sample.y.above;
    }
    return size;
  }

  DP_INLINE void finish(int chunk, int size, const Samples<Real>& s) const {
    const int *heights = p_.heights + chunk, *widths = p_.widths + chunk;
    const int64_t first = first_sample_ + chunk;
    const Real* weights = static_cast<const Real*>(p_.weights) + first;
    Real* grad_weights = static_cast<Real*>(p_.grad_weights) + first;
    Real* grad_locations = static_cast<Real*>(p_.grad_locations) + 2 * first;
    DP_VECTORISE
    for (int64_t i = 0; i < size; ++i) {
      write_gradients(s.dots[i], s.right[i], s.down[i], weights[i], heights[i], widths[i],
                      grad_locations + 2 * i, grad_weights + i);
    }
  }

  const Problem& p_;
  const int64_t value_offset_, first_sample_;
  Stored* const result_;
  const int begin_, end_;
};

}  // namespace dp::deformable::DP_ISA_NAME
