// Deformable aggregation on the GPU. A group of eight threads holds a block of channels.
#include "aggregation/binding.h"
#include "common/sums.cuh"
#include "deformable/sample.cuh"
//
#include "aggregation/view.h"

namespace dp::aggregation::gpu {

// Work item: sums one group of one anchor's channels in registers, with no atomic addition. The
// items of a warp share their anchor, so they skip the same cameras.
template <typename Stored, typename Real = Widened<Stored>>
struct Aggregate {
  Problem p;

  DP_INLINE void operator()(int64_t i) const {
    const int64_t anchor = i / p.groups;
    const int64_t b = anchor / p.anchors;
    const int group = i - anchor * p.groups;
    each_block<Real, 1>(p.width, [&](auto sum, int64_t first, int count) {
      const int64_t channel = group * p.width + first;
      for (int point = 0; point < p.points; ++point) {
        for (int camera = 0; camera < p.cameras; ++camera) {
          const View<Stored> view(p, b, anchor, point, camera);
          if (!view.is_seen()) continue;
          for (int level = 0; level < p.levels; ++level) {
            const Sample<Real> sample = view.sample(level);
            const auto corners = view.template corners<decltype(sum)>(sample, channel, count);
            sum = sum + corners.blend(sample) * view.weight(level, group);
          }
        }
      }
      sum.store(static_cast<Stored*>(p.result) + anchor * p.channels() + channel, count);
    });
  }
};

// Work item: the gradients from one view. The items are ordered by sample, camera, anchor and
// point, since a camera mostly sees all of an anchor's points or none.
template <typename Stored>
struct Differentiate {
  Problem p;
  Sums<Widened<Stored>> grad_features;

  DP_INLINE void operator()(int64_t i) const {
    const int64_t pair = i / p.points;  // of a map and an anchor
    const int64_t map = pair / p.anchors;
    const int64_t b = map / p.cameras;
    const int64_t anchor = b * p.anchors + pair - map * p.anchors;
    View<Stored>(p, b, anchor, i - pair * p.points, map - b * p.cameras).backward(grad_features);
  }
};

struct Kernels {
  using Backend = Cuda;
  static constexpr bool kIsGpu = true;
  static constexpr int64_t kUnit = kRowUnit;

  static void forward(const Problem& p, const Tensor& result) {
    dispatch_floating(p.dtype, [&](auto stored) {
      each_group(Cuda(result), p.batch * p.anchors * p.groups, Aggregate<decltype(stored)>{p});
    });
  }

  static void backward(const Problem& p, const Tensor& grad_features, bool deterministic) {
    const Cuda cuda(grad_features);
    const int64_t per_camera = p.anchors * p.points;
    dispatch_floating(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      accumulate<Widened<Stored>>(cuda, grad_features, per_camera, deterministic, [&](auto sums) {
        each_group(cuda, p.batch * p.cameras * per_camera, Differentiate<Stored>{p, sums});
      });
    });
  }
};

}  // namespace dp::aggregation::gpu

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  using namespace dp::aggregation;
  m.impl("deformable_aggregation", TORCH_BOX(&deformable_aggregation<gpu::Kernels>));
  m.impl("deformable_aggregation_backward",
         TORCH_BOX(&deformable_aggregation_backward<gpu::Kernels>));
}
