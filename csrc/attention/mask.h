// Applies attention's mask to a block of scores, which has one row for each key.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

// Returns a bit for each of `count` booleans, from the lowest bit on. `count` is from 1 to 64.
DP_INLINE uint64_t pack_booleans(const uint8_t* from, int64_t count) {
#if DP_ISA >= DP_AVX512
  const __m512i bytes = load_bytes<__m512i>(from, count);
  return _mm512_test_epi8_mask(bytes, bytes);
#else
  uint64_t bits = 0;
  int64_t i = 0;
#ifdef __x86_64__
  for (; i + 16 <= count; i += 16) {
    const __m128i is_zero = _mm_cmpeq_epi8(load_bytes<__m128i>(from + i, 16), __m128i{});
    bits |= uint64_t(_mm_movemask_epi8(is_zero) ^ 0xffff) << i;
  }
#endif
  for (; i < count; ++i) bits |= uint64_t(from[i] != 0) << i;
  return bits;
#endif
}

// The mask's entries for one block of queries and one of keys.
template <typename T>
class MaskBlock {
  using V = Vec<T>;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr int64_t L = kLanes<T>;
  static constexpr int64_t kWordBits = 8 * sizeof(Word);
  static_assert(kKeyBlock == 64, "a query's booleans must fit in 64 bits");

 public:
  explicit MaskBlock(const Problem& problem) : p(problem) {}

  // Returns false if the mask is boolean and hides all of these keys from all of these queries.
  bool read(const Sequence& s, Block queries, Block keys) {
    key_count = keys.count;
    const char* corner = p.mask.entry(s, queries.first, keys.first);
    if (!p.mask.is_additive()) return read_booleans(corner, queries.count);
    read_terms(corner, queries.count);
    return true;
  }

  // Whether `apply` would leave the scores as they are.
  bool is_neutral() const { return hides_nothing; }

  // Masks vector j of each key's scores, and returns the largest of them and `top`. An additive
  // mask also scales them, since dividing it by the scale instead could overflow.
  V apply(const Matrix<T>& scores, int64_t j, V top) const {
    if (p.mask.is_additive()) {
      const T scale = p.scale;
      for (int64_t i = 0; i < key_count; ++i) {
        V& score = scores.vectors(i)[j];
        score = score * scale + terms.vectors(i)[j];
        top = max(top, score);
      }
      return top;
    }
    const V hidden = splat(-std::numeric_limits<T>::infinity());
    for (int64_t first = 0; first < key_count; first += kWordBits) {
      auto bits = load_bytes<Vec<Word>>(&visible[first / kWordBits][j * L], sizeof(V));
      for (int64_t i = first; i < lesser(first + kWordBits, key_count); ++i) {
        V& score = scores.vectors(i)[j];
        score = (bits & 1) != 0 ? score : hidden;
        top = max(top, score);
        bits >>= 1;
      }
    }
    return top;
  }

  // Queues these entries, unless all queries share them or they are not in rows.
  void prefetch(const Sequence& s, Block queries, Block keys, Prefetcher& prefetcher) const {
    if (!p.mask.per_query || p.mask.per_key != 1) return;
    for (int64_t i = 0; i < queries.count; ++i) {
      prefetcher.add_bytes(p.mask.entry(s, queries.first + i, keys.first),
                           keys.count * p.mask.value_bytes);
    }
  }

 private:
  bool read_booleans(const char* corner, int64_t count) {
    const uint8_t* entries = reinterpret_cast<const uint8_t*>(corner);
    const int64_t per_query = p.mask.per_query;
    const int64_t per_key = p.mask.per_key;
    uint64_t rows[kQueryBlock] = {};
    if (per_key == 1 && per_query == 0) {
      std::fill_n(rows, count, pack_booleans(entries, key_count));
    } else if (per_key == 1) {
      for (int64_t q = 0; q < count; ++q) {
        rows[q] = pack_booleans(entries + q * per_query, key_count);
      }
    } else {
      for (int64_t i = 0; i < key_count; ++i) {
        for (int64_t q = 0; q < count; ++q) {
          rows[q] |= uint64_t(entries[q * per_query + i * per_key] != 0) << i;
        }
      }
    }
    uint64_t seen_by_any = 0;
    uint64_t seen_by_all = ~uint64_t(0);
    for (int64_t q = 0; q < count; ++q) {
      seen_by_any |= rows[q];
      seen_by_all &= rows[q];
    }
    hides_nothing = seen_by_all == ~uint64_t(0) >> (kKeyBlock - key_count);
    for (int64_t word = 0; word < kKeyBlock / kWordBits; ++word) {
      for (int64_t q = 0; q < kQueryBlock; ++q) visible[word][q] = rows[q] >> (word * kWordBits);
    }
    return seen_by_any != 0;
  }

  void read_terms(const char* corner, int64_t count) const {
    // The lanes beyond the last query must not keep an earlier block's NaN.
    for (int64_t i = 0; count % L && i < key_count; ++i) terms.vectors(i)[count / L] = V{};
    dispatch_stored<T>(p.mask.dtype, [&](auto stored) {
      const CopyAxis keys = {key_count, p.mask.per_key, terms.stride()};
      const CopyAxis queries = {count, p.mask.per_query, 1};
      copy_block(reinterpret_cast<const decltype(stored)*>(corner), terms.row(0), keys, kNoAxis,
                 queries);
    });
  }

  const Problem& p;
  int64_t key_count = 0;
  bool hides_nothing = false;
  Word visible[kKeyBlock / kWordBits][kQueryBlock];  // Each query has a bit for each key.
  const Matrix<T> terms{p.mask.is_additive() ? kKeyBlock : 0, kQueryBlock};
};

}  // namespace dp::attention::DP_ISA_NAME
