// Allows fused multiply-adds in the file that includes this first. They shorten products and
// polynomials by half, and make results differ by rounding between instruction sets.
#pragma once

#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif
