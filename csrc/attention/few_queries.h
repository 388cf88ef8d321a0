// Attention's forward pass for sequences with too few queries to fill the lanes of a vector.
//
// It takes one query at a time, with the channels across the lanes, and reads the keys and values
// in place. All scores of a query fit in a small buffer, so the softmax need not be online.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

// Whether `FewQueries` runs the forward pass of a problem whose arithmetic is in T.
template <typename T>
bool has_few_queries(const Problem& p) {
  return p.queries <= kLanes<T> / 4 && p.keys >= kLanes<T> && !p.window && p.q.per_channel == 1 &&
         p.k.per_channel == 1 && p.v.per_channel == 1 && !p.mask.exists && !p.dropout.exists;
}

template <typename Stored>
class FewQueries {
  using T = Widened<Stored>;
  using V = Vec<T>;
  static constexpr int64_t L = kLanes<T>;

 public:
  explicit FewQueries(const Problem& problem) : p(problem) {}

  // Runs one sequence. Without keys, the output and the lse are zero.
  void run(int64_t number) {
    const Sequence s = p.sequence(number);
    const int64_t count = s.valid_keys;
    const Stored* values = token<Stored>(p.v, s, 0);
    for (int64_t i = 0; i < s.queries; ++i) {
      const T top = find_scores(p, s, i, {0, count}, scores);
      const T total = add_values(values, count, top), inverse = count ? 1 / total : 0;
      Stored* out = token<Stored>(p.out, s, i);
      for (int64_t c = 0; c < dim; c += L) {
        store(out + c, load(sums + c) * inverse, lesser(L, dim - c));
      }
      *token<T>(p.lse, s, i) = count ? top + std::log2(total) / log2_scale : 0;
    }
  }

  // Fills `scores` with those of one query and a block of keys, and returns their maximum. The last
  // key is repeated to fill a vector. It is not inlined, so that the backward pass rounds alike.
  [[gnu::noinline]] static T find_scores(const Problem& p, const Sequence& s, int64_t query_index,
                                         Block block, T* scores) {
    const Stored* query = token<Stored>(p.q, s, query_index);
    const Stored* keys = token<Stored>(p.k, s, block.first);
    const int64_t count = block.count;
    const int64_t dim = p.head_dim;
    const int64_t stride = p.k.per_column;
    V top = splat(std::numeric_limits<T>::lowest());
    for (int64_t first = 0; first < count; first += L) {
      const int64_t last = lesser(L, count - first) - 1;
      V products[L] = {};
      for (int64_t c = 0; c < dim; c += L) {
        const int64_t lanes = lesser(L, dim - c);
        const V part = load(query + c, lanes);
        const Stored* key = keys + first * stride + c;
        DP_UNROLL
        for (int64_t i = 0; i < L; ++i) {
          products[i] += part * load(key, lanes);
          key += i < last ? stride : 0;
        }
      }
      transpose(products);
      V score = {};
      DP_UNROLL
      for (int64_t i = 0; i < L; ++i) score += products[i];
      store(scores + first, score);
      top = max(top, score);
    }
    T largest = top[0];
    for (int64_t i = 1; i < L; ++i) largest = greater<T>(largest, top[i]);
    return largest;
  }

 private:
  template <typename Value>
  static Value* token(const Operand& operand, const Sequence& s, int64_t i) {
    return static_cast<Value*>(operand.data) + TokenCursor(operand, s, i).next();
  }

  // Fills `sums` with the weighted sum of the values, and returns the sum of the weights.
  T add_values(const Stored* values, int64_t count, T top) const {
    const int64_t stride = p.v.per_column;
    T* weights = scores;
    V total = {};
    for (int64_t first = 0; first < count; first += L) {
      const V some = keep_first(exp2((load(weights + first) - top) * log2_scale), count - first);
      store(weights + first, some), total += some;
    }
    std::fill_n(sums, round_up(dim, L), 0);
    for (int64_t first = 0; first < count; first += L) {
      const int64_t end = lesser(first + L, count);
      for (int64_t c = 0; c < dim; c += L) {
        const int64_t lanes = lesser(L, dim - c);
        V sum = {};
        for (int64_t i = first; i < end; ++i)
          sum += weights[i] * load(values + i * stride + c, lanes);
        store(sums + c, load(sums + c) + sum);
      }
    }
    return sum_lanes(total);
  }

  const Problem& p;
  const int64_t dim = p.head_dim;
  const T log2_scale = p.log2_scale<T>();
  const simd::Scratch memory{(round_up(p.keys, L) + round_up(dim, L)) * sizeof(T)};
  T *const scores = memory.template as<T>(), *const sums = scores + round_up(p.keys, L);
};

}  // namespace dp::attention::DP_ISA_NAME
