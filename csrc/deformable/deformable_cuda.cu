// Launches and registers deformable attention for the GPU.
#include "deformable/gather.cuh"
#include "deformable/scatter.cuh"

namespace dp::deformable::gpu {

template <typename Stored, typename Kernel, typename... Args>
void launch(const Cuda& cuda, Kernel kernel, const Problem& p, Args... args) {
  const int64_t tiles = ceil_div(p.queries, kQueries<Widened<Stored>>);
  const TiledProblem tiled{p, tiles, p.batch * tiles * p.heads};
  cuda.launch<kThreads<Widened<Stored>>>(kernel, tiled.blocks, tiled, args...);
}

struct Kernels {
  using Backend = Cuda;
  static constexpr bool kIsGpu = true;
  static constexpr int64_t kUnit = kRowUnit;

  static void forward(const Problem& p, const Tensor& result) {
    dispatch_floating(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      launch<Stored>(Cuda(result), forward_kernel<Stored>, p);
    });
  }

  static void backward(const Problem& p, const Tensor& grad_value, bool deterministic) {
    const Cuda cuda(grad_value);
    dispatch_floating(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      launch<Stored>(cuda, sample_gradients_kernel<Stored>, p);
      const auto scatter = deterministic ? value_gradient_kernel<true, Stored>
                                         : value_gradient_kernel<false, Stored>;
      accumulate<Widened<Stored>>(cuda, grad_value, p.queries * p.points, deterministic,
                                  [&](auto sums) { launch<Stored>(cuda, scatter, p, sums); });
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
