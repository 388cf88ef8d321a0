#include "common/fused.h"
//
#include "common/geometry.h"
#include "common/matmul.h"

namespace dp {
namespace {

// Computes a block of the product, of `height` rows by `count` vectors, in registers.
template <int bytes, int height, int count, typename T>
[[gnu::always_inline]] inline void add_block(const Product<T>& p, int64_t top, int64_t left) {
  typedef T Vector __attribute__((vector_size(bytes), aligned(sizeof(T))));
  Vector sums[height][count] = {};
  const T *a = p.a + top * p.a_row, *b = p.b + left;
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_step, b += p.width) {
    DP_UNROLL
    for (int i = 0; i < height; ++i) {
      DP_UNROLL
      for (int j = 0; j < count; ++j) sums[i][j] += a[i * p.a_row] * ((const Vector*)b)[j];
    }
  }
  DP_UNROLL
  for (int i = 0; i < height; ++i) {
    Vector* row = (Vector*)(p.c + (p.rows ? p.rows[top + i] : top + i) * p.width + left);
    DP_UNROLL
    for (int j = 0; j < count; ++j) row[j] += sums[i][j];
  }
}

// Computes the columns from `left` on in panels `count` vectors wide, and the rest in narrower
// ones.
template <int bytes, int count, typename T>
[[gnu::always_inline]] inline void add_panels(const Product<T>& p, int64_t left) {
  constexpr int64_t kColumns = count * bytes / sizeof(T);
  for (; left + kColumns <= p.width; left += kColumns) {
    int64_t top = 0;
    for (; top + 6 <= p.height; top += 6) add_block<bytes, 6, count>(p, top, left);
    for (; top + 2 <= p.height; top += 2) add_block<bytes, 2, count>(p, top, left);
    if (top < p.height) add_block<bytes, 1, count>(p, top, left);
  }
  if constexpr (count > 1) add_panels<bytes, count - 1>(p, left);
}

#ifdef __x86_64__
template <typename T>
[[gnu::target("avx512f")]] void add_avx512(const Product<T> p) {
  add_panels<64, 4>(p, 0);  // 24 sums in 32 registers
}

template <typename T>
[[gnu::target("avx2,fma")]] void add_avx2(const Product<T> p) {
  add_panels<32, 2>(p, 0);  // 12 sums in 16 registers
}
#endif

}  // namespace

template <typename T>
void add_product(const Product<T>& product, int64_t vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes >= 64 && __builtin_cpu_supports("avx512f")) return add_avx512(product);
  if (vector_bytes >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return add_avx2(product);
  }
#endif
  add_panels<16, 2>(Product<T>(product), 0);
}

template void add_product(const Product<float>&, int64_t);
template void add_product(const Product<double>&, int64_t);

}  // namespace dp
