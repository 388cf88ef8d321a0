#include "common/cpu.h"
#include "points/points.h"

namespace dp::points {
namespace {

struct Backend : Cpu {
  using Cpu::Cpu;
  static constexpr int kPoints = 64;  // whose bins are found together, a vector at a time

  static Tensor zeros(const Tensor& peer, const Sizes& sizes, ScalarType dtype) {
    Tensor result = empty(peer, sizes, dtype);
    prefer_huge_pages(result);
    return torch::stable::zero_(result);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("locate_points(Tensor points, Tensor boxes, bool all) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("locate_points", TORCH_BOX(&locate_points<Backend>));
}

}  // namespace dp::points
