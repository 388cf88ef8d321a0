// Checks the arguments of the lift's CPU passes, and registers them as ops. dp_kernels/cpu/lift.py
// pads their inputs and allocates their results.
#include "lift/lift.h"

namespace dp::lift {
namespace {

using GeometryValues = std::vector<double>;

// `geometry_values` holds eleven values: the first voxel's centre (x, y, z), a voxel's size (x, y,
// z), the near and far depths, the grid's size along x, the `Spacing` with its `kUnaligned`, and
// whether cameras are averaged. A `depth` with no bins stands for none.
template <typename T>
Frustum<T> frustum(const Tensor& features, const Tensor& depth, const Tensor& projection,
                   const GeometryValues& geometry_values, int64_t batch, int64_t channels) {
  const int64_t N = depth.size(1), H = depth.size(2), W = depth.size(3), D = depth.size(4);
  expect(features, "features", {batch, N, H, W, padded(channels)}, depth.scalar_type(), features);
  expect(projection, "projection", {batch, N, 3, 4}, ScalarType::Double, features);
  STD_TORCH_CHECK(has_sizes(depth, {batch, N, H, W, D}), "depth has the wrong shape");
  STD_TORCH_CHECK(geometry_values.size() == 11 && geometry_values[8] >= 1 &&
                      geometry_values[8] <= INT32_MAX && std::min(H, W) > 0 &&
                      std::max({N, H, W, D}) < INT32_MAX,
                  "the frustum needs eleven geometry values, and sizes from 1 to 2^31 - 2");
  const double* n = geometry_values.data();
  const Geometry geometry{in<double>(projection),
                          {n[0], n[1], n[2]},
                          {n[3], n[4], n[5]},
                          int(n[8]),
                          int(N),
                          int(H),
                          int(W),
                          int(D),
                          n[6],
                          n[7],
                          Spacing(int(n[9]) % kUnaligned),
                          int(n[9]) < kUnaligned,
                          n[10] != 0};
  const auto strides = depth.strides();
  return {geometry,
          in<T>(features),
          padded(channels),
          in<T>(depth),
          {strides[0], strides[1], strides[2], strides[3], strides[4]}};
}

template <typename T>
Frustum<T> with_gradients(Frustum<T> f, const Tensor& features, const Tensor& grad_features,
                          const Tensor& grad_depth) {
  const int64_t B = features.size(0), N = f.geometry.cameras;
  const int64_t H = f.geometry.height, W = f.geometry.width;
  const ScalarType dtype = features.scalar_type();
  expect(grad_features, "grad_features", {B, N, H, W, f.channels}, dtype, features);
  expect(grad_depth, "grad_depth", {B, N, H, W, f.geometry.bins}, dtype, features);
  f.grad_features = out<T>(grad_features), f.grad_depth = out<T>(grad_depth);
  return f;
}

// The weight takes its sizes from `like` [Z, C, O], which is either `values` or their gradient.
template <typename T>
Weight<T> weight_for(const Volume& bev, const Tensor& values, const Tensor& like,
                     int64_t vector_bytes) {
  const int64_t Z = like.size(0), C = padded(like.size(1)), O = padded(bev.channels);
  expect(like, "weight", {Z, C, O}, values.scalar_type(), values);
  STD_TORCH_CHECK(values.is_contiguous() && values.numel() == like.numel() && bev.levels == 1,
                  "weight does not have the shape that the BEV map needs");
  return {in<T>(values), Z, C, O, vector_bytes};
}

template <typename T>
Volume voxels_for(const Volume& bev, const Weight<T>& weight, const Tensor& t) {
  const Volume voxels(t);
  STD_TORCH_CHECK(voxels.batch == bev.batch && voxels.cells == bev.cells &&
                      voxels.levels == weight.levels && padded(voxels.channels) == weight.channels,
                  "voxels have the wrong shape");
  return voxels;
}

void to_voxel(Tensor result, Tensor features, Tensor depth, Tensor projection,
              GeometryValues geometry_values) {
  dispatch_real(features, [&](auto real) {
    using T = decltype(real);
    const Volume v(result);
    prefer_huge_pages(result);
    sample(Cpu(result),
           frustum<T>(features, depth, projection, geometry_values, v.batch, v.channels), v);
  });
}

void to_voxel_backward(Tensor grad_features, Tensor grad_depth, Tensor grad, Tensor features,
                       Tensor depth, Tensor projection, GeometryValues geometry_values) {
  dispatch_real(features, [&](auto real) {
    using T = decltype(real);
    const Volume v(grad);
    const auto f = frustum<T>(features, depth, projection, geometry_values, v.batch, v.channels);
    sample_backward(Cpu(grad), with_gradients(f, features, grad_features, grad_depth), v);
  });
}

void to_bev(Tensor result, Tensor weight, int64_t vector_bytes, Tensor features, Tensor depth,
            Tensor projection, GeometryValues geometry_values) {
  dispatch_real(features, [&](auto real) {
    using T = decltype(real);
    STD_TORCH_CHECK(weight.scalar_type() == features.scalar_type(), "weight has the wrong dtype");
    const Volume bev(result);
    const auto w = weight_for<T>(bev, weight, weight, vector_bytes);
    const auto f = frustum<T>(features, depth, projection, geometry_values, bev.batch, w.channels);
    collapse(Cpu(result), f, w, bev);
  });
}

void to_bev_backward(Tensor grad_features, Tensor grad_depth, Tensor grad_weight, Tensor grad,
                     Tensor transposed, int64_t vector_bytes, Tensor features, Tensor depth,
                     Tensor projection, GeometryValues geometry_values) {
  dispatch_real(features, [&](auto real) {
    using T = decltype(real);
    STD_TORCH_CHECK(transposed.scalar_type() == features.scalar_type(),
                    "weight has the wrong dtype");
    const Volume bev(grad);
    const auto w = weight_for<T>(bev, transposed, grad_weight, vector_bytes);
    const auto f = frustum<T>(features, depth, projection, geometry_values, bev.batch, w.channels);
    collapse_backward(Cpu(grad), with_gradients(f, features, grad_features, grad_depth),
                      ColumnBands(f.geometry, bev.batch, bev.cells), w, bev, out<T>(grad_weight));
  });
}

void from_voxels(Tensor result, Tensor weight, int64_t vector_bytes, Tensor voxels) {
  dispatch_real(weight, [&](auto real) {
    using T = decltype(real);
    const Volume bev(result);
    const auto w = weight_for<T>(bev, weight, weight, vector_bytes);
    collapse(Cpu(result), StoredVoxels<T>{voxels_for(bev, w, voxels), {}}, w, bev);
  });
}

void from_voxels_backward(Tensor grad_voxels, Tensor grad_weight, Tensor grad, Tensor transposed,
                          int64_t vector_bytes, Tensor voxels) {
  dispatch_real(transposed, [&](auto real) {
    using T = decltype(real);
    const Volume bev(grad);
    const auto w = weight_for<T>(bev, transposed, grad_weight, vector_bytes);
    prefer_huge_pages(grad_voxels);
    const StoredVoxels<T> source{voxels_for(bev, w, voxels), voxels_for(bev, w, grad_voxels)};
    collapse_backward(Cpu(grad), source, CellRanges(bev.batch, bev.cells), w, bev,
                      out<T>(grad_weight));
  });
}

}  // namespace

#define DP_FRUSTUM \
  "Tensor features, Tensor depth, Tensor projection, float[] geometry_values) -> ()"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("_to_voxel(Tensor(a!) voxels, " DP_FRUSTUM);
  m.def(
      "_to_voxel_backward(Tensor(a!) grad_features, Tensor(b!) grad_depth, "
      "Tensor grad, " DP_FRUSTUM);
  m.def("_to_bev(Tensor(a!) bev, Tensor weight, int vector_bytes, " DP_FRUSTUM);
  m.def(
      "_to_bev_backward(Tensor(a!) grad_features, Tensor(b!) grad_depth, Tensor(c!) grad_weight, "
      "Tensor grad, Tensor transposed, int vector_bytes, " DP_FRUSTUM);
  m.def("_from_voxels(Tensor(a!) bev, Tensor weight, int vector_bytes, Tensor voxels) -> ()");
  m.def(
      "_from_voxels_backward(Tensor(a!) grad_voxels, Tensor(b!) grad_weight, Tensor grad, "
      "Tensor transposed, int vector_bytes, Tensor voxels) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("_to_voxel", TORCH_BOX(&to_voxel));
  m.impl("_to_voxel_backward", TORCH_BOX(&to_voxel_backward));
  m.impl("_to_bev", TORCH_BOX(&to_bev));
  m.impl("_to_bev_backward", TORCH_BOX(&to_bev_backward));
  m.impl("_from_voxels", TORCH_BOX(&from_voxels));
  m.impl("_from_voxels_backward", TORCH_BOX(&from_voxels_backward));
}

}  // namespace dp::lift
