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
using Samples = Located<Real, kChunk>;

// The samples of one query, from `first_head` up to `end_head`. corners.h explains `kSpareRow`.
template <typename Stored, bool kSpareRow>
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
          sum = sum +
                Corners<decltype(zeros), kSpareRow>::load(s[i], value, channels, count).blend(s[i]);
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
            const auto corners =
                Corners<decltype(zeros), kSpareRow>::load(s[i], value, channels, count);
            grad.add_dots(corners.pixels, s.dots[i]);
            scatter<kSpareRow>(s[i], grad, grad_value, offset, channels, count);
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
      s.template set<kBackward>(i, sample);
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

// The values need not exist.
template <typename T>
DP_INLINE void prefetch_values(const void* data, int64_t first, int64_t count) {
  const uintptr_t start = uintptr_t(data) + first * sizeof(T);
  for (uintptr_t line = start / 64 * 64; line < start + count * sizeof(T); line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

// Prefetches what some heads of a query read and write. The processor's own prefetcher loses these
// streams among the samples' reads.
template <typename Stored, typename Real = Widened<Stored>>
DP_INLINE void prefetch_query(const Problem& p, int64_t query, int first_head, int end_head) {
  const int64_t row = query * p.heads + first_head;
  const int64_t rows = end_head - first_head;
  prefetch_values<Real>(p.locations, 2 * row * p.points, 2 * rows * p.points);
  prefetch_values<Real>(p.weights, row * p.points, rows * p.points);
  prefetch_values<Stored>(p.result, row * p.channels, rows * p.channels);
  if (!p.grad_weights) return;
  prefetch_values<Real>(p.grad_locations, 2 * row * p.points, 2 * rows * p.points);
  prefetch_values<Real>(p.grad_weights, row * p.points, rows * p.points);
}

// These two are compiled once for each dtype, and not again for each caller.
template <typename Stored, bool kSpareRow = false>
[[gnu::noinline, gnu::flatten]] void forward_query(const Problem& p, int64_t b, int64_t query,
                                                   int first_head, int end_head) {
  alignas(64) Samples<Widened<Stored>> samples;
  Query<Stored, kSpareRow>(p, b, query, first_head, end_head).forward(samples);
}

template <typename Stored, bool kSpareRow = false, typename Real = Widened<Stored>>
[[gnu::noinline, gnu::flatten]] void backward_query(const Problem& p, int64_t b, int64_t query,
                                                    int first_head, int end_head, Real* sums) {
  alignas(64) Samples<Real> samples;
  alignas(64) Real discarded[kShortBlock * kLanes<Real>] = {};
  Query<Stored, kSpareRow>(p, b, query, first_head, end_head).backward(samples, {sums, discarded});
}

}  // namespace dp::deformable::DP_ISA_NAME
