// Writes the gradient of an additive mask, which is that of the scores, summed where the mask is
// broadcast.
//
// Sequences that share a mask take turns at adding to each block of its gradient, in the order of
// their numbers. So the sums need no copies, and do not depend on the number of threads.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

template <typename T>
class MaskGradientWriter {
  static constexpr int64_t L = kLanes<T>;

 public:
  explicit MaskGradientWriter(const Problem& problem) : p(problem), grad(problem.grad_mask) {}

  // Keeps the gradient of a step's scores. `by_key` has a row of elements for each key.
  void keep(const Matrix<T>& by_key, const Step& step) const {
    const CopyAxis queries = {step.queries.count, 1, rows.stride()};
    const CopyAxis keys = {step.keys.count, by_key.stride() * kPerWord, 1};
    copy_transposed(by_key.elements(0), rows.row(0) + step.keys.first, queries, keys);
  }

  // Writes what was kept for a block of queries, which is block `number` of its sequence.
  void write(const Sequence& s, Block queries, int64_t number) const {
    for (int64_t i = 0; i < queries.count; ++i) {
      std::fill(rows.row(i) + s.valid_keys, rows.row(i) + p.keys, 0);
    }
    const int64_t sample = grad.samples == 1 ? 0 : s.sample;
    const int64_t head = grad.heads == 1 ? 0 : s.head;
    const int64_t slice = sample * grad.heads + head;
    const int64_t top = slice * grad.rows + (grad.sums_queries ? number : queries.first);
    if (!grad.turns) return store_rows(top, queries.count);

    const int64_t turn = (s.sample - sample) * (p.heads / grad.heads) + (s.head - head);
    std::atomic<int64_t>& current = grad.turns[slice * ceil_div(p.queries, kQueryBlock) + number];
    while (current != turn) std::this_thread::yield();
    add_rows(top, queries.count);
    ++current;
  }

 private:
  void store_rows(int64_t top, int64_t count) const {
    dispatch_stored<T>(p.mask.dtype, [&](auto stored) {
      auto* to = static_cast<decltype(stored)*>(grad.data) + top * p.keys;
      copy_block(rows.row(0), to, {count, rows.stride(), p.keys}, kNoAxis, {p.keys, 1, 1});
    });
  }

  void add_rows(int64_t top, int64_t count) const {
    const int64_t keys = p.keys;
    for (int64_t i = 0; i < count; ++i) {
      T* to = static_cast<T*>(grad.data) + (grad.sums_queries ? top : top + i) * keys;
      const T* from = rows.row(i);
      for (int64_t key = 0; key < keys; ++key) to[key] += from[key];
    }
  }

  const Problem& p;
  const MaskGradient& grad;
  const Matrix<T> rows{grad.data ? lesser(p.queries, kQueryBlock) : 0, p.keys};
};

}  // namespace dp::attention::DP_ISA_NAME
