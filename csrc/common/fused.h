// Allows fused multiply-adds in the source file that includes this header first. They halve the
// instructions in matrix products and polynomials, but make results differ by rounding between
// instruction sets.
#pragma once

#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif
