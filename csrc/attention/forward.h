// Attention's forward pass, which keeps a running maximum and sum of each query's softmax.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

template <typename T>
class Forward : public BlockLoop<T, Forward<T>> {
  using Base = BlockLoop<T, Forward>;
  using Base::dim, Base::io, Base::keys, Base::L, Base::log2_scale, Base::p, Base::prefetcher;
  using Base::dropout, Base::mask;
  using Base::queries, Base::queries_t, Base::scores, Base::sums, Base::values;
  using typename Base::V;
  friend Base;

 public:
  using Base::Base;

 private:
  void pair_keys(const Step& step) const { values.pair_tokens(step.slot, step.keys.count); }

  void prefetch_queries(const Sequence& s, Block block) {
    prefetcher.add(p.q, s, block.first, block.count);
  }

  void prefetch_results(const Step& step) {
    if (!step.keys.first)
      prefetcher.add(p.out, io.sequence, step.queries.first, step.queries.count);
  }

  void begin_queries(Block block) {
    Base::read_block(p.q, block, queries, queries_t);
    for (int64_t j = 0; j * L < block.count; ++j) {
      row_max[j] = new_max[j] = splat(std::numeric_limits<T>::lowest()), row_sum[j] = V{};
    }
  }

  void add_keys(const Step& step) {
    const int64_t key_count = step.keys.count, count = step.queries.count;
    multiply(Base::token_rows(p.k, keys, step), queries_t, key_count, count, dim, prefetcher,
             [this](int64_t i, int64_t j, V upper, V lower) {
               scores.vectors(i)[j] = upper, scores.vectors(i + 1)[j] = lower;
               new_max[j] = max(new_max[j], max(upper, lower));
             });
    for (int64_t j = 0; j * L < count; ++j) {
      if (Base::is_masked()) new_max[j] = mask.apply(scores, j, row_max[j]);
      if (p.dropout.exists) {
        update_softmax<true>(j, key_count);
      } else {
        update_softmax<false>(j, key_count);
      }
    }
    multiply(Base::channel_rows(p.v, values, step), scores, dim, count, key_count, prefetcher,
             [this](int64_t c, int64_t j, V upper, V lower) {
               V &first = sums.vectors(c)[j], &second = sums.vectors(c + 1)[j];
               first = first * rescale[j] + upper, second = second * rescale[j] + lower;
             });
  }

  void skip_keys(const Step&) const {}

  // Turns the scores of one vector of queries into weights, and updates their maximum and sum.
  template <bool drops>
  void update_softmax(int64_t j, int64_t key_count) {
    for (int64_t i = key_count; i % kRowUnit; ++i) {
      scores.vectors(i)[j] = splat(-std::numeric_limits<T>::infinity());
    }
    const T factor = log2_scale;
    const V top = new_max[j];
    V sum = {};
    for (int64_t i = 0; i < key_count; i += kRowUnit) {
      V w[kRowUnit];
      DP_UNROLL
      for (int r = 0; r < kRowUnit; ++r) w[r] = Base::weight(scores.vectors(i + r)[j], top, factor);
      sum += (w[0] + w[1]) + (w[2] + w[3]);
      if constexpr (drops) {
        DP_UNROLL
        for (int r = 0; r < kRowUnit; ++r) w[r] = dropout.kept(i + r, j, w[r]);
      }
      store_row_pair(scores, i, j, w[0], w[1]);
      store_row_pair(scores, i + 2, j, w[2], w[3]);
    }
    rescale[j] = exp2((row_max[j] - top) * factor);
    row_max[j] = top, row_sum[j] = row_sum[j] * rescale[j] + sum;
  }

  // Normalises and writes the output, and writes the lse. A query that sees no key gives zeros.
  void end_queries(Block block, int64_t) {
    const bool may_see_nothing = p.mask.exists || !io.sequence.valid_keys;
    V inverse[kQueryBlock / L];
    for (int64_t j = 0; j * L < block.count; ++j) {
      inverse[j] = 1 / row_sum[j];
      if (may_see_nothing) inverse[j] = row_sum[j] == 0 ? V{} : inverse[j];
      for (int64_t c = 0; c < dim; ++c) sums.vectors(c)[j] *= inverse[j];
    }
    Base::write_sums(p.out, block, p.dropout.gain);
    TokenCursor cursor(p.lse, io.sequence, block.first);
    for (int64_t i = 0; i < block.count; ++i) {
      T* lse = static_cast<T*>(p.lse.data) + cursor.next();
      const T top = row_max[i / L][i % L];
      const T sum = row_sum[i / L][i % L];
      if (p.mask.is_additive()) {
        lse[0] = top;
        lse[p.lse.per_channel] = inverse[i / L][i % L];
      } else {
        lse[0] = may_see_nothing && sum == 0 ? 0 : top + std::log2(sum) / log2_scale;
      }
    }
  }

  V row_max[kQueryBlock / L], row_sum[kQueryBlock / L];
  V new_max[kQueryBlock / L];  // The maximum that includes the current block of keys.
  V rescale[kQueryBlock / L];  // The factor that moves earlier sums to that new maximum.
};

}  // namespace dp::attention::DP_ISA_NAME
