// cast_rays on the GPU, with a thread for each ray.
//
// A ray stays in registers, and stores no path. It takes several steps before it reads their
// voxels, so that a thread waits for memory once for all of them.
#include "common/cuda.cuh"
#include "occupancy/binding.h"

namespace dp::occupancy {
namespace {

constexpr int kSteps = 8;

// Work item: one ray.
template <typename T>
struct CastRay {
  Problem<T> problem;

  DP_HD void operator()(int64_t i) const {
    const int64_t sample = i / problem.count / problem.fans;
    const int64_t fan = i / problem.count % problem.fans;
    const int64_t number = i % problem.count;
    const Vec3<int> shape = problem.grid.shape;
    Ray ray = Ray::of(problem.origins.at(sample, fan, number),
                      problem.directions.at(sample, fan, number), problem.grid);
    if (!ray.is_inside(shape) && !ray.enter(shape)) return problem.write_miss(i);

    const uint8_t* const occupied = problem.occupied_in(sample);
    int end = -1;
    while (end < 0) {
      int path[kSteps];
      ray.walk<kSteps>(shape, [&](int k, int index) { path[k] = index; });
      end = end_of_walk<kSteps>(occupied, [&](int k) { return path[k]; });
    }
    problem.write_end(i, ray, end);
  }
};

struct GpuKernel {
  template <typename T>
  static void cast(const Problem<T>& problem, const Tensor& voxels) {
    Cuda(voxels).each(problem.batch * problem.fans * problem.count, 0, CastRay<T>{problem});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("cast_rays", TORCH_BOX(&cast_rays<GpuKernel>));
}

}  // namespace dp::occupancy
