// The product of two matrices that are small enough to stay in one core's cache.
//
// It exists so that a kernel can make its operand, multiply it and use the result on one thread
// without leaving the cache, which a call to torch's threaded product would not allow.
#pragma once

#include <stdint.h>

namespace dp {

constexpr int64_t kPad = 16;  // rows are padded to a multiple of this, which any vector divides

// c[row(i), :] += sum over k of a[i * a_row + k * a_step] * b[k, :], for i below `height`.
template <typename T>
struct Product {
  const T* a;
  int64_t a_row, a_step;
  const T* b;  // [depth, width]
  T* c;        // [any, width]
  int64_t height, depth, width;
  const int* rows = nullptr;  // row(i), or null for i itself
};

// Uses the widest vectors that the processor has, up to `vector_bytes`.
template <typename T>
void add_product(const Product<T>& product, int64_t vector_bytes);

}  // namespace dp
