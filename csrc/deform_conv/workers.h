// The entry points of one instruction set's deformable convolution. Each takes tasks until none are
// left.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "simd/channels.h"
//
#include "deformable/sample.h"
#include "simd/copy.h"
//
#include "deformable/corners.h"
//
#include "deform_conv/tile.h"
//
#include "deform_conv/backward.h"
#include "deform_conv/forward.h"

namespace dp::deform_conv::DP_ISA_NAME {

// The kernels compute in float32 or float64, so nothing is compiled for the bfloat16 instructions.
template <typename Body>
void dispatch([[maybe_unused]] const Problem& p, [[maybe_unused]] const Body& body) {
  if constexpr (DP_ISA != DP_AVX512_BF16) dispatch_widened(p.dtype, body);
}

inline void weights_worker(const Problem& p, const Forward& f, Tasks& tasks) {
  dispatch(p, [&](auto real) {
    for (int64_t task; tasks.take(task);) pack_weights<decltype(real)>(p, f, task);
  });
}

inline void rows_worker(const Problem& p, const Forward& f, Tasks& tasks) {
  dispatch(p, [&](auto real) {
    for (int64_t task; tasks.take(task);) pack_rows<decltype(real)>(p, f, task);
  });
}

inline void forward_worker(const Problem& p, const Forward& f, Tasks& tasks) {
  dispatch(p, [&](auto real) { convolve<decltype(real)>(p, f, tasks); });
}

inline void backward_worker(const Problem& p, const Backward& g, Tasks& tasks) {
  dispatch(p, [&](auto real) { differentiate<decltype(real)>(p, g, tasks); });
}

}  // namespace dp::deform_conv::DP_ISA_NAME
