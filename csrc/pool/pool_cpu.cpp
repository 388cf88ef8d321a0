// Schedules and registers bev_pool for the CPU, where it is always deterministic.
#include "common/fused.h"
//
#include "pool/bands.h"

#define DP_KERNEL_HEADER "pool/strips.h"
#include "simd/for_each_isa.h"

namespace dp::pool {
namespace {

// A thread is worth waking for this many multiplications, which take some tens of microseconds.
constexpr double kGrain = 1 << 20;

int64_t threads_for(const Problem& p) {
  const double points = double(p.cameras) * p.depths * p.height * p.width;
  return simd::threads_for(p.batch * (points + p.cell_count) * (p.channels + 16), kGrain);
}

struct Kernels {
  static constexpr int kRowUnit = 1;

  static void forward(const Problem& p, const Tensor&, const Tensor& voxels, bool) {
    const Cpu cpu(voxels);
    const int64_t threads = threads_for(p);
    const Bands bands(cpu, p, threads);
    const auto worker = DP_FOR_ISA(simd::best_isa(p.dtype), forward);
    prefer_huge_pages(voxels);
    void* const sums = voxels.data_ptr();
    Tasks tasks{p.batch * bands.per_sample};
    simd::on_threads(threads, [&] { worker(p, bands, sums, tasks); });
  }

  static void backward(const Problem& p, const Tensor&, const Tensor& grad,
                       const Tensor& grad_features, const Tensor& grad_depth) {
    const auto worker = DP_FOR_ISA(simd::best_isa(p.dtype), backward);
    const Images of_features = Images::of(grad_features), of_depth = Images::of(grad_depth);
    const void* const upstream = grad.const_data_ptr();
    Tasks tasks{p.batch * p.cameras * strips_in(p)};
    simd::on_threads(lesser(threads_for(p), tasks.count),
                     [&] { worker(p, upstream, of_features, of_depth, tasks); });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "bev_pool(Tensor features, Tensor depth, Tensor cells, int[] shape, bool deterministic) -> "
      "Tensor");
  m.def(
      "bev_pool_backward(Tensor grad, Tensor features, Tensor depth, Tensor cells) -> "
      "(Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("bev_pool", TORCH_BOX(&bev_pool<Kernels>));
  m.impl("bev_pool_backward", TORCH_BOX(&bev_pool_backward<Kernels>));
}

}  // namespace dp::pool
