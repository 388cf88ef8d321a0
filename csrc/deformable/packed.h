// Deformable attention on a copy of one head.
//
// Rows that straddle cache lines, or are far apart, are slow to read and far slower to add to. So a
// thread copies one head of one sample into padded, consecutive rows. It then hands `Query` several
// queries of that head at a time, as if they were the heads of one query.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::deformable::DP_ISA_NAME {

template <typename Stored, typename Real = Widened<Stored>>
class PackedHead {
 public:
  explicit PackedHead(const Problem& p)
      : p_(p),
        width_(round_up(p.channels, kLanes<Real>)),
        samples_(kStep * p.points),
        table_(3 * samples_),
        staged_(6 * samples_),
        memory_(((p.grad_weights ? 2 : 1) * (p.pixels + 1) + kStep) * width_ * sizeof(Real)) {
    for (int64_t i = 0; i < samples_; ++i) {
      table_[i] = p.heights[i % p.points];
      table_[samples_ + i] = p.widths[i % p.points];
      table_[2 * samples_ + i] = p.first_rows[i % p.points] / p.heads;
    }
    std::fill_n(rows_ - width_, width_, Real(0));
    packed_.pixels = p.pixels;
    packed_.channels = width_;
    packed_.heads = 1;
    packed_.points = p.points;
    packed_.heights = table_.data();
    packed_.widths = packed_.heights + samples_;
    packed_.first_rows = packed_.widths + samples_;
    packed_.value = rows_;
    packed_.result = results_;
    packed_.locations = locations_;
    packed_.weights = weights_;
    packed_.grad_locations = grad_locations_;
    packed_.grad_weights = grad_weights_;
  }

  // Computes one head of sample b's queries from `begin` up to `end`.
  void forward(int64_t b, int head, int64_t begin, int64_t end) {
    pack(b, head);
    for (int64_t query = begin; query < end; query += kStep) {
      const int count = lesser(end - query, kStep);
      const int64_t row = stage(b, head, query, count);
      forward_query<Real, true>(packed_, 0, 0, 0, count);
      copy_out(results_, width_, static_cast<Stored*>(p_.result), row, count, p_.channels);
    }
  }

  // Writes one head's gradients for sample b. That of `value` goes to `grad_value`.
  void backward(int64_t b, int head, Real* grad_value) {
    pack(b, head);
    Real* const sums = rows_ + (p_.pixels + 1) * width_;
    std::fill_n(sums - width_, (p_.pixels + 1) * width_, Real(0));
    for (int64_t query = 0; query < p_.queries; query += kStep) {
      const int count = lesser(p_.queries - query, kStep);
      const int64_t row = stage(b, head, query, count);
      copy_padded(static_cast<const Stored*>(p_.result), row, count, results_);
      backward_query<Real, true>(packed_, 0, 0, 0, count, sums);
      Real* const grad_locations = static_cast<Real*>(p_.grad_locations);
      copy_out(grad_locations_, 2 * p_.points, grad_locations, row, count, 2 * p_.points);
      copy_out(grad_weights_, p_.points, static_cast<Real*>(p_.grad_weights), row, count,
               p_.points);
    }
    copy_out(sums, width_, grad_value, b * p_.pixels * p_.heads + head, p_.pixels, p_.channels);
  }

 private:
  static constexpr int64_t kStep = 16;   // queries, whose samples then fill whole vectors
  static constexpr int64_t kAhead = 32;  // rows, by which a copy prefetches

  void pack(int64_t b, int head) {
    const int64_t row = b * p_.pixels * p_.heads + head;
    copy_padded(static_cast<const Stored*>(p_.value), row, p_.pixels, rows_);
  }

  // Copies the locations and the weights of `count` queries. Returns the first one's row.
  int64_t stage(int64_t b, int head, int64_t query, int count) {
    const int64_t row = (b * p_.queries + query) * p_.heads + head;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = (row + i * p_.heads) * p_.points;
      prefetch_query<Stored>(p_, b * p_.queries + query + i + kStep, head, head + 1);
      copy_row(static_cast<const Real*>(p_.locations) + 2 * first, locations_ + 2 * i * p_.points,
               2 * p_.points);
      copy_row(static_cast<const Real*>(p_.weights) + first, weights_ + i * p_.points, p_.points);
    }
    return row;
  }

  template <typename To>
  static DP_INLINE void copy_row(const Real* from, To* to, int64_t size) {
    if (size < kLanes<Real>) return store(to, load(from, size), size);
    const int64_t last =
        size - kLanes<Real>;  // A whole vector that overlaps is faster than a part.
    for (int64_t i = 0; i < last; i += kLanes<Real>) store(to + i, load(from + i));
    store(to + last, load(from + last));
  }

  // These two copy `count` rows of one head, from `row` on, out of or into a whole tensor.
  void copy_padded(const Stored* tensor, int64_t row, int64_t count, Real* to) const {
    const int64_t channels = p_.channels, stride = p_.heads * channels, width = width_;
    const Stored* from = tensor + row * channels;
    for (int64_t i = 0; i < count; ++i, from += stride, to += width) {
      prefetch_values<Stored>(from, kAhead * stride, channels);
      for (int64_t c = 0; c < channels; c += kLanes<Real>) {
        store(to + c, load(from + c, lesser(channels - c, kLanes<Real>)));
      }
    }
  }

  template <typename To>
  void copy_out(const Real* from, int64_t stride, To* tensor, int64_t row, int64_t count,
                int64_t size) const {
    const int64_t heads = p_.heads;
    for (int64_t i = 0; i < count; ++i) {
      if (i + kAhead < count)
        prefetch_values<To>(tensor, (row + (i + kAhead) * heads) * size, size);
      copy_row(from + i * stride, tensor + (row + i * heads) * size, size);
    }
  }

  const Problem& p_;
  const int64_t width_, samples_;  // the samples are those of one step
  std::vector<int> table_;
  std::vector<Real> staged_;
  const simd::Scratch memory_;
  Real* const results_ = memory_.as<Real>();
  Real* const rows_ = results_ + (kStep + 1) * width_;  // after a spare row, as are the sums
  Real* const locations_ = staged_.data();
  Real* const weights_ = locations_ + 2 * samples_;
  Real* const grad_locations_ = weights_ + samples_;
  Real* const grad_weights_ = grad_locations_ + 2 * samples_;
  Problem packed_ = {};
};

}  // namespace dp::deformable::DP_ISA_NAME
