// The instructions that our kernels write in PTX. They need compute capability 8.0, and trap on an
// older GPU. tests/kernels/emulator/common/ptx.cuh has the same functions for the CPU.
//
// A word holds two 16-bit values of type T, the first in its low half. The comments call lane
// 4g + t of a warp (g, t). An 8 x 8 matrix is spread over a warp so that lane (g, t) holds columns
// 2t and 2t + 1 of row g.
#pragma once

#include "common/cuda.cuh"

#if __CUDA_ARCH__ >= 800
#define DP_PTX(...) asm(__VA_ARGS__)
#define DP_ORDERED_PTX(...) asm volatile(__VA_ARGS__)
#else
#define DP_PTX(...) __trap()
#define DP_ORDERED_PTX(...) __trap()
#endif

namespace dp::ptx {

// Rounds two values to T, and returns them as a word.
template <typename T>
DP_DEVICE uint32_t pack(float low, float high) {
  uint32_t word = 0;
  if constexpr (kIsHalf<T>) {
    DP_PTX("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    DP_PTX("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Returns value 0 or 1 of a word.
template <typename T>
DP_DEVICE float unpack(uint32_t word, int which) {
  if constexpr (kIsHalf<T>) {
    float value = 0;
    DP_PTX("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(word >> 16 * which)));
    return value;
  } else {
    return __uint_as_float(which ? word & 0xffff0000u : word << 16);
  }
}

// Transposes an 8 x 8 matrix.
DP_DEVICE uint32_t transposed(uint32_t word) {
  DP_ORDERED_PTX("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Adds the product of a (16 x 16) and b (16 x 8) to `sums` (16 x 8), on tensor cores.
//
// The words of `a` are its upper left, lower left, upper right and lower right 8 x 8 matrices.
// b0 and b1 are the transposes of the upper and the lower half of b. Lane (g, t) has the sums in
// columns 2t and 2t + 1, first of row g and then of row 8 + g.
template <typename T>
DP_DEVICE void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define DP_MMA(type)                                                                           \
  DP_ORDERED_PTX("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                        \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(sums[0]), \
                 "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.x), "r"(a.y), "r"(a.z),   \
                 "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    DP_MMA("f16");
  } else {
    DP_MMA("bf16");
  }
#undef DP_MMA
}

// The same with a of 16 x 8, whose halves are `upper` and `lower`, and b of 8 x 8.
template <typename T>
DP_DEVICE void mma_of_8(float (&sums)[4], uint32_t upper, uint32_t lower, uint32_t b) {
#define DP_MMA(type)                                                                  \
  DP_ORDERED_PTX("mma.sync.aligned.m16n8k8.row.col.f32." type "." type                \
                 ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" : "+f"(sums[0]), \
                 "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(upper), "r"(lower), "r"(b))
  if constexpr (kIsHalf<T>) {
    DP_MMA("f16");
  } else {
    DP_MMA("bf16");
  }
#undef DP_MMA
}

// Loads four 8 x 8 matrices from shared memory, or their transposes. Lane 8i + r gives the address
// of row r of matrix i.
template <bool kTransposed = false>
DP_DEVICE uint4 load_matrices(const uint4* row) {
  uint4 words = {};
  [[maybe_unused]] const unsigned address = __cvta_generic_to_shared(row);
#define DP_LOAD_MATRICES(option)                                     \
  DP_ORDERED_PTX("ldmatrix.sync.aligned.m8n8.x4" option              \
                 ".shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(words.x), \
                 "=r"(words.y), "=r"(words.z), "=r"(words.w) : "r"(address) : "memory")
  if constexpr (kTransposed) {
    DP_LOAD_MATRICES(".trans");
  } else {
    DP_LOAD_MATRICES("");
  }
#undef DP_LOAD_MATRICES
  return words;
}

// Starts to copy 16 bytes to shared memory. Unless `exists`, it reads nothing and writes zeros.
DP_DEVICE void start_copy(uint4* to, const void* from, bool exists) {
  DP_ORDERED_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(
                     unsigned(__cvta_generic_to_shared(to))),
                 "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Waits for the copies that this thread has started.
DP_DEVICE void finish_copies() { DP_ORDERED_PTX("cp.async.wait_all;" : : : "memory"); }

// The least value in the warp.
DP_DEVICE int warp_min(int value) {
  DP_ORDERED_PTX("redux.sync.min.s32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// 2^x, 1 / x and 1 / sqrt(x) to about 22 bits. Subnormal numbers count as zero.
DP_DEVICE float exp2(float x) {
  DP_PTX("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DP_DEVICE float reciprocal(float x) {
  DP_PTX("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DP_DEVICE float rsqrt(float x) {
  DP_PTX("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace dp::ptx
