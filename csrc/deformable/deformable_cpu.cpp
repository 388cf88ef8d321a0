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

constexpr int64_t kCachedValues = 1 << 19;  // A core's own cache holds about this many.
constexpr int64_t kMostCopies = 4;          // of one head, by threads that share its queries

// Copying a head pays if it has a sample for each pixel, and the copy is better aligned or cached.
bool is_packed(const Problem& p) {
  const bool gains = p.channels % 16 || p.pixels * p.channels <= kCachedValues;
  return gains && p.queries * p.points >= p.pixels;
}

struct Kernels {
  using Backend = Cpu;
  static constexpr bool kIsGpu = false;

  static constexpr int64_t kUnit = 1;

  static void forward(const Problem& p, const Tensor& result) {
    const int64_t isa = simd::best_isa(p.dtype);
    const int64_t threads = threads_for(p);
    prefer_huge_pages(result);
    if (is_packed(p)) {
      const int64_t parts = lesser(ceil_div(threads, p.batch * p.heads), kMostCopies);
      Tasks tasks{p.batch * p.heads * parts};
      return simd::on_threads(lesser(threads, tasks.count),
                              [&] { DP_FOR_ISA(isa, packed_forward)(p, parts, tasks); });
    }
    // Long tasks keep neighbouring queries, and the pixels that they share, in one core's cache.
    const int64_t queries = p.batch * p.queries;
    const int64_t per_task = ceil_div(queries, 4 * threads);
    Tasks tasks{ceil_div(queries, per_task)};
    simd::on_threads(threads, [&] { DP_FOR_ISA(isa, forward)(p, per_task, tasks); });
  }

  static void backward(const Problem& p, const Tensor& grad_value, bool) {
    const int64_t isa = simd::best_isa(p.dtype);
    const int64_t threads = lesser(threads_for(p), p.batch * p.heads);
    prefer_huge_pages(grad_value);
    void* const sums = grad_value.data_ptr();
    if (is_packed(p)) {
      Tasks tasks{p.batch * p.heads};
      return simd::on_threads(threads, [&] { DP_FOR_ISA(isa, packed_backward)(p, sums, tasks); });
    }
    const int64_t parts = lesser<int64_t>(threads / std::gcd(threads, p.batch), p.heads);
    Tasks tasks{p.batch * parts};
    simd::on_threads(lesser(threads, tasks.count),
                     [&] { DP_FOR_ISA(isa, backward)(p, parts, sums, tasks); });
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
