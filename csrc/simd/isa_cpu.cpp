// Lets Python limit the instruction sets that the SIMD kernels use.
#include "simd/isa.h"

namespace dp::simd {
namespace {

void limit_isa(int64_t limit) { isa_limit = limit; }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) { m.def("_limit_isa(int limit) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CompositeExplicitAutograd, m) {
  m.impl("_limit_isa", TORCH_BOX(&limit_isa));
}

}  // namespace dp::simd
