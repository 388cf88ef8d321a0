// Compiles the header that DP_KERNEL_HEADER names once for each instruction set.
//
// That header has no include guard, and puts its code in a namespace named DP_ISA_NAME. It must not
// be the first to include any shared header, whose inline functions would then be compiled for one
// instruction set and called on another. DP_FOR_ISA in simd/isa.h picks a version at run time.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <utility>

#include "simd/isa.h"

#ifdef __x86_64__
// GCC 12 wrongly warns that its own AVX-512 intrinsics use uninitialised values.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define DP_INLINE __attribute__((always_inline)) inline

#define DP_ISA DP_BASELINE
#define DP_ISA_NAME baseline
#include DP_KERNEL_HEADER
#undef DP_ISA
#undef DP_ISA_NAME

#ifdef DP_X86_ISAS
#pragma GCC push_options

#pragma GCC target("avx2,fma,f16c")
#define DP_ISA DP_AVX2
#define DP_ISA_NAME avx2
#include DP_KERNEL_HEADER
#undef DP_ISA
#undef DP_ISA_NAME

#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#define DP_ISA DP_AVX512
#define DP_ISA_NAME avx512
#include DP_KERNEL_HEADER
#undef DP_ISA
#undef DP_ISA_NAME

#pragma GCC target("avx512bf16")
#define DP_ISA DP_AVX512_BF16
#define DP_ISA_NAME avx512_bf16
#include DP_KERNEL_HEADER
#undef DP_ISA
#undef DP_ISA_NAME

#pragma GCC pop_options
#endif
