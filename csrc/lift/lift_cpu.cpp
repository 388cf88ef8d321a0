// Samples a span of bird's-eye cells from the frustum, and scatters their gradients back.
// Working span by span lets frustum_to_bev collapse each one before it samples the next.
#include "common/cpu.h"
#include "lift/lift.h"

namespace dp::lift {
namespace {

// features [B, H, W, C], depth [B, H, W, D] and voxels [B, cells, Z, C], of which only the
// voxels' first three axes may have any strides.
template <typename T>
struct Span {
  Geometry geometry;
  const T *features, *depth;
  const double* projection;
  int64_t first_cell, batch, cells, levels, channels, strides[3];

  Span(const Tensor& f, const Tensor& d, const Tensor& p, const Tensor& voxels,
       const std::vector<double>& g, int64_t nx, int64_t spacing, int64_t first_cell)
      : features(in<T>(f)),
        depth(in<T>(d)),
        projection(in<double>(p)),
        first_cell(first_cell),
        batch(f.size(0)),
        cells(voxels.size(1)),
        levels(voxels.size(2)),
        channels(f.size(3)),
        strides{voxels.stride(0), voxels.stride(1), voxels.stride(2)} {
    const int64_t H = f.size(1), W = f.size(2), D = d.size(3);
    expect(f, "features", {batch, H, W, channels}, f.scalar_type(), f);
    expect(d, "depth", {batch, H, W, D}, f.scalar_type(), f);
    expect(p, "projection", {batch, 3, 4}, ScalarType::Double, f);
    STD_TORCH_CHECK(has_sizes(voxels, {batch, cells, levels, channels}) &&
                        voxels.scalar_type() == f.scalar_type() &&
                        (channels <= 1 || voxels.numel() == 0 || voxels.stride(3) == 1),
                    "voxels must be [B, cells, Z, C], with adjacent channels");
    STD_TORCH_CHECK(g.size() == 8 && nx > 0 && H > 0 && W > 0 && D > 0, "invalid geometry");
    geometry = {{g[0], g[1], g[2]}, {g[3], g[4], g[5]}, nx, H, W, D, g[6], g[7], Spacing(spacing)};
  }

  int64_t offset(int64_t b, int64_t cell, int64_t z) const {
    return b * strides[0] + cell * strides[1] + z * strides[2];
  }

  // Calls visit(pixel, bilinear weight, interpolated depth, bins) for the voxel's pixels whose
  // row is `band` modulo `bands`.
  template <typename Visit>
  void corners(int64_t b, int64_t cell, int64_t z, int64_t band, int64_t bands, Visit visit) const {
    Sample s;
    if (!geometry.locate(projection + 12 * b, first_cell + cell, z, s)) return;
    for (int j = 0; j < 2; ++j) {
      if (bands > 1 && s.v.index[j] % bands != band) continue;
      for (int i = 0; i < 2; ++i) {
        const double weight = s.v.weight[j] * s.u.weight[i];
        if (weight == 0) continue;
        const int64_t pixel = (b * geometry.height + s.v.index[j]) * geometry.width + s.u.index[i];
        const T* d = depth + pixel * geometry.bins;
        visit(pixel, weight,
              s.bin.weight[0] * d[s.bin.index[0]] + s.bin.weight[1] * d[s.bin.index[1]], s.bin);
      }
    }
  }
};

template <typename T>
void add_scaled(T* __restrict sum, const T* __restrict row, T scale, int64_t count) {
  for (int64_t c = 0; c < count; ++c) sum[c] += scale * row[c];
}

// Independent partial sums let the compiler vectorise without reordering any addition.
template <typename T>
T dot(const T* a, const T* b, int64_t count) {
  constexpr int kLanes = 16;
  T partial[kLanes] = {}, sum = 0;
  int64_t c = 0;
  for (; c + kLanes <= count; c += kLanes) {
    for (int k = 0; k < kLanes; ++k) partial[k] += a[c + k] * b[c + k];
  }
  for (; c < count; ++c) sum += a[c] * b[c];
  for (int k = 0; k < kLanes; ++k) sum += partial[k];
  return sum;
}

void sample_span(Tensor voxels, Tensor features, Tensor depth, Tensor projection,
                 std::vector<double> geometry, int64_t nx, int64_t spacing, int64_t first_cell) {
  dispatch_real(features, [&](auto real) {
    using T = decltype(real);
    const Span<T> span(features, depth, projection, voxels, geometry, nx, spacing, first_cell);
    T* const result = out<T>(voxels);
    Cpu(features).each(span.batch * span.cells, 16, [span, result](int64_t i) {
      const int64_t b = i / span.cells, cell = i % span.cells, C = span.channels;
      for (int64_t z = 0; z < span.levels; ++z) {
        T* const voxel = result + span.offset(b, cell, z);
        std::fill_n(voxel, C, T(0));
        span.corners(b, cell, z, 0, 1, [&](int64_t pixel, double weight, double d, const Taps&) {
          add_scaled(voxel, span.features + pixel * C, T(weight * d), C);
        });
      }
    });
  });
}

// Each thread owns interleaved rows of an image, so no atomics are needed and the result does not
// depend on the thread count.
void scatter_span(Tensor grad_features, Tensor grad_depth, Tensor grad_voxels, Tensor features,
                  Tensor depth, Tensor projection, std::vector<double> geometry, int64_t nx,
                  int64_t spacing, int64_t first_cell) {
  const auto like = [](const Tensor& t) { return Sizes(t.sizes().begin(), t.sizes().end()); };
  expect(grad_features, "grad_features", like(features), features.scalar_type(), features);
  expect(grad_depth, "grad_depth", like(depth), features.scalar_type(), features);
  dispatch_real(features, [&](auto real) {
    using T = decltype(real);
    const Span<T> span(features, depth, projection, grad_voxels, geometry, nx, spacing, first_cell);
    const T* const grads = in<T>(grad_voxels);
    T *const to_features = out<T>(grad_features), *const to_depth = out<T>(grad_depth);
    const int64_t bands =
        ceil_div(torch::stable::get_num_threads(), greater<int64_t>(span.batch, 1));
    Cpu(features).each(span.batch * bands, 1, [=](int64_t task) {
      const int64_t b = task / bands, C = span.channels;
      for (int64_t cell = 0; cell < span.cells; ++cell) {
        for (int64_t z = 0; z < span.levels; ++z) {
          const T* const grad = grads + span.offset(b, cell, z);
          const auto visit = [&](int64_t pixel, double weight, double d, const Taps& bin) {
            add_scaled(to_features + pixel * C, grad, T(weight * d), C);
            const double along = weight * dot(grad, span.features + pixel * C, C);
            T* const bins = to_depth + pixel * span.geometry.bins;
            for (int k = 0; k < 2; ++k) bins[bin.index[k]] += T(along * bin.weight[k]);
          };
          span.corners(b, cell, z, task % bands, bands, visit);
        }
      }
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "_sample_span(Tensor(a!) voxels, Tensor features, Tensor depth, Tensor projection, "
      "float[] geometry, int nx, int spacing, int first_cell) -> ()");
  m.def(
      "_scatter_span(Tensor(a!) grad_features, Tensor(b!) grad_depth, Tensor grad_voxels, "
      "Tensor features, Tensor depth, Tensor projection, float[] geometry, int nx, int spacing, "
      "int first_cell) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("_sample_span", TORCH_BOX(&sample_span));
  m.impl("_scatter_span", TORCH_BOX(&scatter_span));
}

}  // namespace dp::lift
