// Finds which of a block's weights dropout keeps. dp_kernels/_core/dropout.py defines the draws.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

template <typename T>
class DropoutBlock {
  static constexpr int64_t L = kLanes<T>;
  using Words = typename VectorType<uint32_t, L>::type;
  using Draws = typename VectorType<int32_t, L>::type;
  using Flags = decltype(Vec<T>{} < Vec<T>{});

 public:
  explicit DropoutBlock(const Problem& problem) : p(problem) {}

  void draw_queries(const Sequence& s, Block block) {
    draw(s, block.first, round_up(block.count, L), query_low, query_high);
  }

  void draw_keys(const Sequence& s, Block block) {
    draw(s, p.queries + block.first, round_up(block.count, kRowUnit), key_low, key_high);
  }

  // Returns `values`, which belong to key i and to vector j of the queries, with zeros where they
  // are dropped.
  DP_INLINE Vec<T> kept(int64_t i, int64_t j, Vec<T> values) const {
    const Words low = load_bytes<Words>(query_low + j * L, sizeof(Words)) ^ key_low[i];
    const Words high = load_bytes<Words>(query_high + j * L, sizeof(Words)) ^ key_high[i];
    const Draws draws = Draws(low * (high | 1));
    return __builtin_convertvector(draws, Flags) >= threshold ? values : Vec<T>{};
  }

 private:
  // Writes the halves of the SplitMix64 numbers of `count` tokens, from token `first` on.
  void draw(const Sequence& s, int64_t first, int64_t count, uint32_t* low, uint32_t* high) const {
    const uint64_t counter = (s.sample * p.heads + s.head) * (p.queries + p.keys) + first;
    const uint64_t seed = p.dropout.seed;
    for (int64_t i = 0; i < count; ++i) {
      uint64_t x = seed + (counter + i) * 0x9e3779b97f4a7c15;
      x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
      x = (x ^ x >> 27) * 0x94d049bb133111eb;
      x ^= x >> 31;
      low[i] = x;
      high[i] = x >> 32;
    }
  }

  const Problem& p;
  const LaneOf<Flags> threshold = p.dropout.threshold;
  uint32_t query_low[kQueryBlock];
  uint32_t query_high[kQueryBlock];
  uint32_t key_low[kKeyBlock];
  uint32_t key_high[kKeyBlock];
};

}  // namespace dp::attention::DP_ISA_NAME
