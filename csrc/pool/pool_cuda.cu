// bev_pool and frustum_cells for the GPU. Neighbouring groups of threads work on the same image
// column, so they find its features, or its voxels' gradients, in the first-level cache.
#include "pool/slabs.cuh"
//
#include "pool/pool.h"

namespace dp::pool::gpu {

// The image column with this index, counting through all cameras and samples.
template <typename Stored>
struct Place {
  int64_t b, camera, u;
  Column<Stored> column;

  DP_INLINE Place(const Problem& p, int64_t index)
      : b(index / p.width / p.cameras),
        camera(index / p.width - b * p.cameras),
        u(index % p.width),
        column{start<const Stored>(p.features),
               p.features.per_row,
               p.channels,
               points<const Stored>(p.depth),
               points<const int>(p.cells),
               int(p.depths),
               int(p.height)} {}

  template <typename T>
  DP_INLINE T* start(const Images& images) const {
    return images.column<T>(b, camera, u);
  }

  template <typename T>
  DP_INLINE Points<T> points(const Images& images) const {
    return {start<T>(images), images.per_plane, images.per_row};
  }
};

// Work item: one column at one depth.
template <typename Stored>
struct Forward {
  Problem p;
  Sums<Widened<Stored>> voxels;

  DP_INLINE void operator()(int64_t i) const {
    const Place<Stored> at(p, i / p.depths);
    scatter(at.column, i % p.depths, 0, p.cell_count, voxels, at.b * p.cell_count * p.channels);
  }
};

// Work item: one pixel.
template <typename Stored>
struct Backward {
  Problem p;
  const Stored* grad;
  Images grad_features, grad_depth;

  DP_INLINE void operator()(int64_t i) const {
    const Place<Stored> at(p, i / p.height);
    const int v = i % p.height;
    gather(at.column, v, grad + at.b * p.cell_count * p.channels, p.cell_count,
           at.template start<Stored>(grad_features) + v * grad_features.per_row,
           at.template points<Widened<Stored>>(grad_depth));
  }
};

struct Kernels {
  static constexpr int kRowUnit = simd::gpu::kRowUnit;

  // Points the problem at padded, channels-last features, which it returns.
  static Tensor pad(Problem& p, const Tensor& features) {
    const Tensor rows = Padded::input(features, kImageOrder, kRowUnit);
    p.features = Images::of(rows), p.channels = rows.size(2);
    return rows;
  }

  static void forward(Problem p, const Tensor& features, const Tensor& voxels, bool deterministic) {
    const Cuda cuda(voxels);
    const Tensor rows = pad(p, features);
    const int64_t columns = p.cameras * p.width * p.depths;
    dispatch_floating(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      accumulate<Widened<Stored>>(cuda, voxels, columns * p.height, deterministic, [&](auto sums) {
        each_group(cuda, p.batch * columns, Forward<Stored>{p, sums});
      });
    });
  }

  static void backward(Problem p, const Tensor& features, const Tensor& grad,
                       const Tensor& grad_features, const Tensor& grad_depth) {
    const Cuda cuda(grad);
    const Tensor rows = pad(p, features);
    Padded dots(grad_depth, kRowMajor, 1, widened(p.dtype));
    dispatch_floating(p.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      each_group(
          cuda, p.batch * p.cameras * p.width * p.height,
          Backward<Stored>{p, in<Stored>(grad), Images::of(grad_features), Images::of(dots.rows)});
    });
    dots.write_back();
  }
};

// For float32 and the 16-bit dtypes, outside deterministic mode.
struct SlabKernels : Kernels {
  static void forward(Problem p, const Tensor& features, Tensor voxels, bool deterministic) {
    STD_TORCH_CHECK(!deterministic && p.dtype != ScalarType::Double,
                    "this kernel has neither a deterministic mode nor float64");
    const Cuda cuda(voxels);
    const Tensor rows = pad(p, features);
    const int64_t units = ceil_div(p.channels, kGroupSize * kRowUnit);
    const int64_t blocks = Block::count(p);
    torch::stable::zero_(voxels);
    const auto launch = [&](auto stored) {
      using Stored = decltype(stored);
      const auto kernel = units % 3 ? slabs_kernel<Stored, 2> : slabs_kernel<Stored, 3>;
      cuda.launch<kThreads>(kernel, blocks, p, blocks, out<float>(voxels));
    };
    if (p.dtype == ScalarType::Float) return launch(float{});
    dispatch_16_bit(p.dtype, launch);
  }
};

}  // namespace dp::pool::gpu

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "_cuda_bev_pool(Tensor features, Tensor depth, Tensor cells, int[] shape, bool "
      "deterministic) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("frustum_cells", TORCH_BOX(&dp::pool::frustum_cells<dp::Cuda>));
  m.impl("bev_pool", TORCH_BOX(&dp::pool::bev_pool<dp::pool::gpu::Kernels>));
  m.impl("_cuda_bev_pool", TORCH_BOX(&dp::pool::bev_pool<dp::pool::gpu::SlabKernels>));
  m.impl("bev_pool_backward", TORCH_BOX(&dp::pool::bev_pool_backward<dp::pool::gpu::Kernels>));
}
