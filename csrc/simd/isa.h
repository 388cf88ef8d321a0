// Chooses among the instruction sets (ISAs) for which simd/for_each_isa.h compiles a kernel.
#pragma once

#include <stdint.h>

#include <atomic>

#include "common/strided.h"

#if defined(__x86_64__) && !defined(__clang__)
#define DP_X86_ISAS
#endif

// The values are those of `Isa` in dp_kernels/cpu/isa.py. They are macros so that #if can test
// them.
#define DP_BASELINE 0
#define DP_AVX2 1
#define DP_AVX512 2
#define DP_AVX512_BF16 3

namespace dp::simd {

// dp_kernels/cpu/isa.py sets this.
inline std::atomic<int64_t> isa_limit = DP_AVX512_BF16;

// Returns the best ISA up to the limit that this processor has and that is of use for `dtype`.
inline int64_t best_isa([[maybe_unused]] ScalarType dtype) {
  [[maybe_unused]] const int64_t limit = isa_limit;
#ifdef DP_X86_ISAS
  // Every processor with AVX2 and FMA also has F16C.
  if (limit < DP_AVX2 || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return DP_BASELINE;
  }
  if (limit < DP_AVX512 || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return DP_AVX2;
  }
  const bool wants_bf16 = limit >= DP_AVX512_BF16 && dtype == ScalarType::BFloat16;
  return wants_bf16 && __builtin_cpu_supports("avx512bf16") ? DP_AVX512_BF16 : DP_AVX512;
#else
  return DP_BASELINE;
#endif
}

}  // namespace dp::simd

// A pointer to the version of the function `name` that was compiled for `isa`.
#ifdef DP_X86_ISAS
#define DP_FOR_ISA(isa, name) \
  std::array{&baseline::name, &avx2::name, &avx512::name, &avx512_bf16::name}[isa]
#else
#define DP_FOR_ISA(isa, name) (static_cast<void>(isa), &baseline::name)
#endif
