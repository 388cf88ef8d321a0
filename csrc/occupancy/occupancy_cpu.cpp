// Schedules and registers cast_rays for the CPU.
#include "occupancy/binding.h"
#include "simd/launch.h"

namespace dp::occupancy {
constexpr int kBundle = 144;  // rays that are walked together. They fit the first-level cache
}

#define DP_KERNEL_HEADER "occupancy/bundle.h"
#include "simd/for_each_isa.h"

namespace dp::occupancy {
namespace {

// A thread is worth waking for this many rays, which take some tens of microseconds.
constexpr double kGrain = 1024;

struct Kernel {
  template <typename T>
  static void cast(const Problem<T>& problem, const Tensor& voxels) {
    prefer_huge_pages(voxels);
    const int64_t per_sample = problem.fans * problem.count;
    const auto worker = DP_FOR_ISA(simd::best_isa(ScalarType::Double), cast_bundles<T>);
    Tasks tasks{problem.batch * ceil_div(per_sample, kBundle)};
    simd::on_threads(simd::threads_for(problem.batch * per_sample, kGrain),
                     [&] { worker(problem, tasks); });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "cast_rays(Tensor occupied, Tensor origins, Tensor directions, float[] metric) -> "
      "(Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("cast_rays", TORCH_BOX(&cast_rays<Kernel>));
}

}  // namespace dp::occupancy
