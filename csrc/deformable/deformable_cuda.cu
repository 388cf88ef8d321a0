// Deformable attention for the GPU. A group of threads takes one head of one query. A thread block
// takes the same head of consecutive queries, which tend to sample the same pixels.
#include "common/sums.cuh"
#include "deformable/binding.h"
//
#include "deformable/deformable.h"

namespace dp::deformable::gpu {

template <typename Stored, bool kBackward>
struct Pass {
  using Real = Widened<Stored>;
  Problem p;
  Sums<Real> grad_value;

  int64_t count() const { return round_up(p.batch * p.queries, kGroups) * p.heads; }

  DP_INLINE void operator()(int64_t i) const {
    __shared__ Samples<Real> samples[kGroups];
    const int group = i % kGroups, head = i / kGroups % p.heads;
    const int64_t index = i / kGroups / p.heads * kGroups + group;
    if (index >= p.batch * p.queries) return;
    const Query<Stored> query(p, index / p.queries, index, head, head + 1);
    if constexpr (kBackward) {
      query.backward(samples[group], grad_value);
    } else {
      query.forward(samples[group]);
    }
  }
};

struct Kernels {
  using Backend = Cuda;
  static constexpr bool kIsGpu = true;

  static int64_t row_unit(int64_t, double) { return kRowUnit; }

  static void forward(const Problem& p, const Tensor& result) {
    dispatch_floating(p.dtype, [&](auto stored) {
      const Pass<decltype(stored), false> pass{p, {}};
      each_group(Cuda(result), pass.count(), pass);
    });
  }

  static void backward(const Problem& p, const Tensor& grad_value, bool deterministic) {
    const Cuda cuda(grad_value);
    dispatch_floating(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      const int64_t terms = p.queries * p.points;
      accumulate<Widened<Stored>>(cuda, grad_value, terms, deterministic, [&](auto sums) {
        const Pass<Stored, true> pass{p, sums};
        each_group(cuda, pass.count(), pass);
      });
    });
  }
};

}  // namespace dp::deformable::gpu

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  using dp::deformable::gpu::Kernels;
  m.impl("deformable_attention", TORCH_BOX(&dp::deformable::deformable_attention<Kernels>));
  m.impl("deformable_attention_backward",
         TORCH_BOX(&dp::deformable::deformable_attention_backward<Kernels>));
}
