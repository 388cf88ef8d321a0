// Copies blocks of values between memory orders and dtypes, by transposing them in registers.
//
// This header is compiled once for each instruction set, after simd/vector.h.

namespace dp::simd::DP_ISA_NAME {

// One axis of a copy: its size, and its strides in the source and the target.
struct CopyAxis {
  int64_t size, from, to;
};

// Like `load` and `store`, but they also take 32-bit integers.
template <typename T>
DP_INLINE auto load_any(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, int>) {
    return load_bytes<Vec<int>>(from, count * sizeof(int));
  } else {
    return load(from, count);
  }
}

template <typename T, typename V>
DP_INLINE void store_any(T* to, V v, int64_t count) {
  if constexpr (std::is_same_v<T, int>) {
    store_bytes(to, v, count * sizeof(int));
  } else {
    store(to, v, count);
  }
}

// Copies a matrix whose source has a stride of 1 along `a`, and whose target has it along `b`.
template <typename From, typename To>
void copy_transposed(const From* from, To* to, CopyAxis a, CopyAxis b) {
  using V = decltype(load_any(from, 0));
  constexpr int64_t kSide = sizeof(V) / sizeof(LaneOf<V>);
  const auto copy_tile = [&](int64_t i, int64_t j, int64_t along_a, int64_t along_b) {
    V tile[kSide];
    DP_UNROLL
    for (int k = 0; k < kSide; ++k) {
      tile[k] = k < along_b ? load_any(from + (j + k) * b.from + i, along_a) : V{};
    }
    transpose(tile);
    DP_UNROLL
    for (int k = 0; k < kSide; ++k) {
      if (k < along_a) store_any(to + (i + k) * a.to + j, tile[k], along_b);
    }
  };
  for (int64_t j = 0; j < b.size; j += kSide) {
    for (int64_t i = 0; i < a.size; i += kSide) {
      copy_tile(i, j, lesser(a.size - i, kSide), lesser(b.size - j, kSide));
    }
  }
}

// Copies a block with three axes. The target's stride along `inner` must be 1.
template <typename From, typename To>
void copy_block(const From* from, To* to, CopyAxis a, CopyAxis b, CopyAxis inner) {
  constexpr int64_t kStep = kVectorBytes / sizeof(Widened<From>);
  if (b.from == 1) std::swap(a, b);
  for (int64_t j = 0; j < b.size; ++j, from += b.from, to += b.to) {
    if (inner.from != 1 && a.from == 1) {
      copy_transposed(from, to, a, inner);
      continue;
    }
    for (int64_t i = 0; i < a.size; ++i) {
      const From* source = from + i * a.from;
      To* target = to + i * a.to;
      if (inner.from != 1) {
        for (int64_t k = 0; k < inner.size; ++k) target[k] = To(source[k * inner.from]);
        continue;
      }
      for (int64_t k = 0; k < inner.size; k += kStep) {
        const int64_t count = lesser(inner.size - k, kStep);
        store_any(target + k, load_any(source + k, count), count);
      }
    }
  }
}

}  // namespace dp::simd::DP_ISA_NAME
