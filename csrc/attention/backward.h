// Attention's backward pass. It recomputes the softmax from the lse, and finds all three gradients
// with five products for each block of scores.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

template <typename T>
class Backward : public BlockLoop<T, Backward<T>> {
  using Base = BlockLoop<T, Backward>;
  using Base::dim, Base::io, Base::keys, Base::L, Base::p, Base::prefetcher, Base::queries;
  using Base::dropout, Base::mask;
  using Base::queries_t, Base::scores, Base::sums, Base::values, Base::words;
  using typename Base::V;
  friend Base;

 public:
  using Base::Base;

  void run(int64_t task) {
    task_ = task;
    Base::run(task);
    if (p.splits == 1) zero_unused_keys();
  }

  // Adds up, in order, the partial gradients that the splits of a sequence have left.
  void merge(int64_t sequence) {
    io.sequence = p.sequence(sequence);
    for (int64_t first = 0; first < io.sequence.valid_keys; first += kKeyBlock) {
      const int64_t count = lesser(kKeyBlock, io.sequence.valid_keys - first);
      grad_keys.clear(count), grad_values.clear(count);
      for (int64_t split = 0; split < p.splits; ++split) {
        const auto [begin, end] = Base::blocks_of(split);
        for (int64_t i = 0; begin < end && i < count; ++i) {
          const T* from = partial(sequence * p.splits + split, first + i);
          for (int64_t c = 0; c < dim; c += L) {
            grad_keys.vectors(i)[c / L] += load(from + c, lesser(L, dim - c));
            grad_values.vectors(i)[c / L] += load(from + dim + c, lesser(L, dim - c));
          }
        }
      }
      write_key_grads({first, count}, 0);
    }
    zero_unused_keys();
  }

 private:
  void pair_keys(const Step& step) const { keys.pair_tokens(step.slot, step.keys.count); }

  void prefetch_queries(const Sequence& s, Block block) {
    for (auto* from : {&p.out, &p.grad_out, &p.q})
      prefetcher.add(*from, s, block.first, block.count);
  }

  void prefetch_results(const Step& step) {
    const Sequence& s = io.sequence;
    if (!step.keys.first) prefetcher.add(p.grad_q, s, step.queries.first, step.queries.count);
    if (!step.is_last || p.splits > 1) return;
    for (auto* to : {&p.grad_k, &p.grad_v})
      prefetcher.add(*to, s, step.keys.first, step.keys.count);
  }

  // Packs a block of queries and of the output's gradient, and finds their `lse` and `delta`.
  void begin_queries(Block block) {
    const Matrix<T>& out_t = queries_t;  // The queries' buffers hold the output for a moment.
    Base::read_block(p.out, block, queries, out_t);
    Base::read_block(p.grad_out, block, grad_out, grad_out_t);
    for (int64_t j = 0; j * L < block.count; ++j) {
      V sum = {};
      for (int64_t c = 0; c < words; ++c) {
        sum = dot(sum, out_t.vectors(c)[j], grad_out_t.vectors(c)[j]);
      }
      // An infinite lse gives weights of zero to the lanes beyond the last query.
      lse[j] = splat(std::numeric_limits<T>::infinity());
      top_weight[j] = V{};
      delta[j] = sum;
    }
    TokenCursor cursor(p.lse, io.sequence, block.first);
    for (int64_t i = 0; i < block.count; ++i) {
      const T* saved = static_cast<const T*>(p.lse.data) + cursor.next();
      lse[i / L][i % L] = saved[0];
      if (p.mask.is_additive()) top_weight[i / L][i % L] = saved[p.lse.per_channel];
    }
    follows_few_queries = has_few_queries<T>(p) && has_large_scores(block.count);
    Base::read_block(p.q, block, queries, queries_t);
    queries.pair_tokens(0, block.count), grad_out.pair_tokens(0, block.count);
  }

  // Whether the last bit of a score may change its weight by more than some tens of roundings.
  bool has_large_scores(int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      if (std::fabs(lse[i / L][i % L]) * Base::log2_scale > 32) return true;
    }
    return false;
  }

  void add_keys(const Step& step) {
    const int64_t key_count = step.keys.count, count = step.queries.count, slot = step.slot;
    // This is the left operand of the two products that sum over the queries.
    const Matrix<T>& by_query = kPerWord == 2 ? narrow_scores : scores;

    find_weights(step);
    if (p.dropout.exists) drop_weights(step);
    multiply(rows_of(p.dropout.exists ? kept_weights : by_query), grad_out.by_token(), key_count,
             dim, count, prefetcher, Accumulate{grad_values, slot, step.is_first});

    if (p.dropout.exists) {
      find_score_grads<true>(step);
    } else {
      find_score_grads<false>(step);
    }
    if (p.grad_mask.data) mask_gradient.keep(by_query, step);
    multiply(rows_of(by_query), queries.by_token(), key_count, dim, count, prefetcher,
             Accumulate{grad_keys, slot, step.is_first});
    multiply(Base::channel_rows(p.k, keys, step), scores, dim, count, key_count, prefetcher,
             Accumulate{sums, 0, false});
    if (step.is_last) end_keys(step);
  }

  void skip_keys(const Step& step) const {
    if (step.is_first) {
      grad_keys.clear(round_up(step.keys.count, kRowUnit), step.slot);
      grad_values.clear(round_up(step.keys.count, kRowUnit), step.slot);
    }
    if (step.is_last) end_keys(step);
  }

  // Writes the gradients of a step's keys and values, or this split's share of them.
  void end_keys(const Step& step) const {
    if (p.splits == 1) return write_key_grads(step.keys, step.slot);
    for (int64_t i = 0; i < step.keys.count; ++i) {
      T* to = partial(task_, step.keys.first + i);
      std::copy_n(grad_keys.row(step.slot + i), dim, to);
      std::copy_n(grad_values.row(step.slot + i), dim, to + dim);
    }
  }

  // Fills `scores` with the softmax's weights.
  void find_weights(const Step& step) {
    const auto multiply_keys = [&](const auto& finish) {
      multiply(Base::token_rows(p.k, keys, step), queries_t, step.keys.count, step.queries.count,
               dim, prefetcher, finish);
    };
    const T factor = Base::log2_scale;
    if (!follows_few_queries && !Base::is_masked()) {
      return multiply_keys([this, factor](int64_t i, int64_t j, V upper, V lower) {
        store_weights(i, j, weight_of(upper, j, factor), weight_of(lower, j, factor));
      });
    }
    if (follows_few_queries) {
      find_scores_of_few_queries(step.keys);
    } else {
      multiply_keys([this](int64_t i, int64_t j, V upper, V lower) {
        scores.vectors(i)[j] = upper;
        scores.vectors(i + 1)[j] = lower;
      });
    }
    for (int64_t j = 0; j * L < step.queries.count; ++j) {
      if (Base::is_masked()) mask.apply(scores, j, V{});
      const V share = p.mask.is_additive() ? top_weight[j] : splat(T(1));
      for (int64_t i = 0; i < round_up(step.keys.count, kRowUnit); i += 2) {
        store_weights(i, j, share * weight_of(scores.vectors(i)[j], j, factor),
                      share * weight_of(scores.vectors(i + 1)[j], j, factor));
      }
    }
  }

  // `FewQueries` rounds its scores differently, so one may exceed the lse.
  DP_INLINE V weight_of(V score, int64_t j, T factor) const {
    return Base::weight(min(lse[j], score), lse[j], factor);
  }

  DP_INLINE void store_weights(int64_t i, int64_t j, V upper, V lower) const {
    scores.vectors(i)[j] = upper;
    scores.vectors(i + 1)[j] = lower;
    store_narrow(i, j, upper, lower);
  }

  void drop_weights(const Step& step) const {
    for (int64_t i = 0; i < round_up(step.keys.count, kRowUnit); ++i) {
      for (int64_t j = 0; j * L < step.queries.count; ++j) {
        store(kept_weights.elements(i) + j * L, dropout.kept(i, j, scores.vectors(i)[j]));
      }
    }
  }

  // The gradient of the scores replaces the weights. Where a word holds two values, row i / 2 is
  // written after rows i and i + 1 are read, so no row is lost that is still needed.
  template <bool drops>
  void find_score_grads(const Step& step) {
    multiply(Base::token_rows(p.v, values, step), grad_out_t, step.keys.count, step.queries.count,
             dim, prefetcher, [this](int64_t i, int64_t j, V upper, V lower) {
               if constexpr (drops) {
                 upper = dropout.kept(i, j, upper * gain);
                 lower = dropout.kept(i + 1, j, lower * gain);
               }
               upper = scores.vectors(i)[j] * (upper - delta[j]);
               lower = scores.vectors(i + 1)[j] * (lower - delta[j]);
               store_row_pair(scores, i, j, upper, lower);
               store_narrow(i, j, upper, lower);
             });
  }

  // Fills `scores` with the very numbers that `FewQueries` found the lse from. `multiply` is
  // quicker, but sums in another order.
  void find_scores_of_few_queries(Block block) const {
    const int64_t rows = round_up(block.count, kRowUnit);
    for (int64_t i = 0; i < rows; ++i) scores.vectors(i)[0] = V{};
    dispatch_dtype(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      for (int64_t query = 0; query < io.sequence.queries; ++query) {
        Widened<Stored> column[kKeyBlock];
        FewQueries<Stored>::find_scores(p, io.sequence, query, block, column);
        for (int64_t i = 0; i < rows; ++i) scores.row(i)[query] = column[i];
      }
    });
  }

  void end_queries(Block block, int64_t number) const {
    Base::write_sums(p.grad_q, block, p.scale);
    if (p.grad_mask.data) mask_gradient.write(io.sequence, block, number);
  }

  void write_key_grads(Block block, int64_t slot) const {
    io.write(p.grad_k, block.first, block.count, grad_keys, slot, p.scale);
    io.write(p.grad_v, block.first, block.count, grad_values, slot, gain);
  }

  void zero_unused_keys() const {
    const Sequence& s = io.sequence;
    const int64_t used = s.queries ? s.valid_keys : 0;
    if (used == s.keys) return;
    io.write_zeros(p.grad_k, used, s.keys), io.write_zeros(p.grad_v, used, s.keys);
  }

  T* partial(int64_t task, int64_t key) const {
    return static_cast<T*>(p.partial_grads) + (task * p.keys + key) * 2 * dim;
  }

  // Where a word holds two values, also stores two rows with neighbouring queries in each word.
  DP_INLINE void store_narrow(int64_t i, int64_t j, V upper, V lower) const {
    if constexpr (kPerWord == 2) {
      store(narrow_scores.elements(i) + j * L, upper);
      store(narrow_scores.elements(i + 1) + j * L, lower);
    }
  }

  // Adds a product to the rows of `total` from `top` on, or overwrites them if `is_first`.
  struct Accumulate {
    const Matrix<T>& total;
    int64_t top;
    bool is_first;

    DP_INLINE void operator()(int64_t i, int64_t j, V upper, V lower) const {
      V &first = total.vectors(top + i)[j], &second = total.vectors(top + i + 1)[j];
      if (!is_first) upper += first, lower += second;
      first = upper, second = lower;
    }
  };

  int64_t task_ = 0;
  bool follows_few_queries = false;  // Whether this block's scores must be those of `FewQueries`.
  const TokenMatrix<T> grad_out{kQueryBlock, dim};
  const Matrix<T> grad_out_t{words, kQueryBlock};
  const Matrix<T> narrow_scores{kPerWord == 2 ? kKeyBlock : 0, kQueryBlock / 2};
  const Matrix<T> grad_keys{Base::key_capacity, dim}, grad_values{Base::key_capacity, dim};
  const Matrix<T> kept_weights{p.dropout.exists ? kKeyBlock : 0, kQueryBlock / kPerWord};
  const T gain = p.dropout.gain;
  const MaskGradientWriter<T> mask_gradient{p};
  V lse[kQueryBlock / L];         // With an additive mask, this is the largest score,
  V top_weight[kQueryBlock / L];  // and this is its weight.
  V delta[kQueryBlock / L];       // This is grad_out . out, which the softmax's gradient subtracts.
};

}  // namespace dp::attention::DP_ISA_NAME
