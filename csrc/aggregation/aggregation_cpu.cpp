// Schedules and registers deformable aggregation for the CPU, where it is always deterministic.
#include "common/fused.h"
//
#include "aggregation/binding.h"
#include "simd/launch.h"

#define DP_KERNEL_HEADER "aggregation/workers.h"
#include "simd/for_each_isa.h"

namespace dp::aggregation {
namespace {

constexpr int64_t kGrain = 1 << 18;  // Sampling this many values takes some tens of microseconds.

int64_t threads_for(const Problem& p) {
  const double views = double(p.batch) * p.anchors * p.points * p.cameras;
  return simd::threads_for(views * p.levels * p.channels(), kGrain);
}

struct Kernels {
  using Backend = Cpu;
  static constexpr bool kIsGpu = false;
  static constexpr int64_t kUnit = 1;

  static void forward(const Problem& p, const Tensor&) {
    const auto worker = DP_FOR_ISA(simd::best_isa(p.dtype), forward);
    const int64_t threads = threads_for(p);
    const int64_t per_task = ceil_div(p.batch * p.anchors, 8 * threads);
    Tasks tasks{ceil_div(p.batch * p.anchors, per_task)};
    simd::on_threads(threads, [&] { worker(p, per_task, tasks); });
  }

  static void backward(const Problem& p, const Tensor& grad_features, bool) {
    const auto worker = DP_FOR_ISA(simd::best_isa(p.dtype), backward);
    prefer_huge_pages(grad_features);
    void* const sums = grad_features.data_ptr();
    Tasks tasks{p.batch * p.cameras};
    simd::on_threads(lesser(threads_for(p), tasks.count), [&] { worker(p, sums, tasks); });
  }
};

}  // namespace

#define DP_INPUTS "Tensor features, Tensor locations, Tensor weights, Tensor? shapes, int[] sizes"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("deformable_aggregation(" DP_INPUTS ") -> Tensor");
  m.def("deformable_aggregation_backward(Tensor grad, " DP_INPUTS
        ", bool deterministic) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("deformable_aggregation", TORCH_BOX(&deformable_aggregation<Kernels>));
  m.impl("deformable_aggregation_backward", TORCH_BOX(&deformable_aggregation_backward<Kernels>));
}

}  // namespace dp::aggregation
