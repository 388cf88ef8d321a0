// cast_rays on the GPU, with a thread for each ray.
//
// A ray stays in registers, and stores no path. It takes several steps before it reads their
// voxels, so that a thread waits for memory once for all of them.
#include "common/cuda.cuh"
#include "occupancy/binding.h"

#define DP_ISA_NAME gpu
#include "occupancy/ray.h"

namespace dp::occupancy {
namespace {

// Work item: one ray.
template <typename T>
struct CastRay {
  Problem<T> problem;

  DP_HD void operator()(int64_t i) const {
    const int64_t sample = i / problem.count / problem.fans;
    const int64_t fan = i / problem.count % problem.fans;
    const int64_t number = i % problem.count;
    const Vec3<int> shape = problem.grid.shape;
    auto ray = gpu::Ray<double>::of(problem.origins.at(sample, fan, number),
                                    problem.directions.at(sample, fan, number), problem.grid);
    const bool meets_grid = ray.is_inside(shape) || ray.enter(shape);
    const auto hit = ray.hit_at(meets_grid ? walk(ray, problem.occupied_in(sample)) : -1, shape);
    problem.write(i, hit.distance, hit.voxel);
  }

  // Returns the index of the voxel in which the ray ends.
  DP_HD int walk(const gpu::Ray<double>& ray, const uint8_t* occupied) const {
    auto walker = gpu::Walker<double>::of(ray, problem.grid.shape);
    int path[kSteps] = {};
    const auto index_at = [&](int step) {  // path[step] would keep the path out of registers
      int index = path[0];
      DP_UNROLL
      for (int k = 1; k < kSteps; ++k) index = k == step ? path[k] : index;
      return index;
    };
    do {
      DP_UNROLL
      for (int k = 0; k < kSteps; ++k) {
        path[k] = int(walker.index);
        walker.step();
      }
    } while (!gpu::has_ended(occupied, index_at));
    return gpu::end_of_walk(occupied, index_at);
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
