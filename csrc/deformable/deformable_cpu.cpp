// Schedules and registers deformable attention for the CPU, where it is always deterministic.
#include "common/fused.h"
//
#include <numeric>

#include "deformable/binding.h"
#include "simd/launch.h"

#define DP_KERNEL_HEADER "deformable/workers.h"
#include "simd/for_each_isa.h"

namespace dp::deformable {
namespace {

constexpr int64_t kGrain = 1 << 12;  // This many samples take some tens of microseconds.

int64_t threads_for(const Problem& p) {
  return simd::threads_for(double(p.batch) * p.queries * p.heads * p.points, kGrain);
}

struct Kernels {
  using Backend = Cpu;
  static constexpr bool kIsGpu = false;

  // Rows that straddle cache lines are slow to read, and far slower to add to. Padding them takes a
  // copy, which pays once each is used several times.
  static int64_t row_unit(int64_t channels, double samples_per_row) {
    return channels % 8 && samples_per_row >= 4 ? 16 : 1;
  }

  static void forward(const Problem& p, const Tensor& result) {
    const auto worker = DP_FOR_ISA(simd::best_isa(p.dtype), forward);
    // Long tasks keep neighbouring queries, and the pixels that they share, in one core's cache.
    const int64_t threads = threads_for(p), queries = p.batch * p.queries;
    const int64_t per_task = ceil_div(queries, 4 * threads);
    prefer_huge_pages(result);
    Tasks tasks{ceil_div(queries, per_task)};
    simd::on_threads(threads, [&] { worker(p, per_task, tasks); });
  }

  static void backward(const Problem& p, const Tensor& grad_value, bool) {
    const auto worker = DP_FOR_ISA(simd::best_isa(p.dtype), backward);
    const int64_t threads = threads_for(p);
    const int64_t parts = lesser<int64_t>(threads / std::gcd(threads, p.batch), p.heads);
    prefer_huge_pages(grad_value);
    void* const sums = grad_value.data_ptr();
    Tasks tasks{p.batch * parts};
    simd::on_threads(lesser(threads, tasks.count), [&] { worker(p, parts, sums, tasks); });
  }
};

}  // namespace

#define DP_INPUTS "Tensor value, Tensor locations, Tensor weights, Tensor? shapes, int[] sizes"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("deformable_attention(" DP_INPUTS ") -> Tensor");
  m.def("deformable_attention_backward(Tensor grad, " DP_INPUTS
        ", bool deterministic) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("deformable_attention", TORCH_BOX(&deformable_attention<Kernels>));
  m.impl("deformable_attention_backward", TORCH_BOX(&deformable_attention_backward<Kernels>));
}

}  // namespace dp::deformable
