// Checks the arguments of deformable aggregation and allocates its results.
// dp_kernels/aggregation.py has the signatures.
#pragma once

#include "deformable/levels.h"

namespace dp::aggregation {

// A row is the channels of one pixel or one anchor. It has `groups` groups of `width` channels.
struct Problem {
  ScalarType dtype;
  int64_t batch, anchors, pixels, width;
  int cameras, points, levels, groups;
  const int* table;  // each level's height, then their widths, then their first pixels
  const void *features, *locations, *weights;
  void* result;  // or, in the backward pass, its gradient
  void *grad_locations, *grad_weights;

  DP_HD int64_t channels() const { return groups * width; }
};

// A checked problem, and the tensors that it points into. `Kernels` has the device's `Backend`, the
// `kUnit` to which it pads a group's channels, and its two passes.
template <typename Kernels>
class Call {
 public:
  Call(const Tensor& features, const Tensor& locations, const Tensor& weights,
       const std::optional<Tensor>& shapes, const Sizes& sizes) {
    STD_TORCH_CHECK(features.dim() == 4 && weights.dim() == 6,
                    "features or weights has the wrong shape");
    const int64_t B = features.size(0), N = features.size(1), S = features.size(2);
    const int64_t A = weights.size(1), P = weights.size(2), L = weights.size(4),
                  G = weights.size(5);
    const int64_t C = features.size(3);
    const ScalarType dtype = features.scalar_type();
    expect_strided(locations, "locations", {B, A, P, N, 2}, widened(dtype), features);
    expect_strided(weights, "weights", {B, A, P, N, L, G}, widened(dtype), features);
    STD_TORCH_CHECK(G > 0 && C % G == 0, "the groups must divide the channels");
    STD_TORCH_CHECK(greater(greater(S, P * N), L * G) <= INT32_MAX,
                    "there are too many pixels, points or groups");
    const deformable::Levels<Kernels> levels("deformable_aggregation", features, S, L, shapes,
                                             sizes);
    p.groups = G;
    result_sizes = {B, A, C};
    is_empty = !C || !weights.numel();
    if (is_empty) return;

    const Tensor rows = padded(features, dtype).filled();
    p = {dtype,
         B,
         A,
         S,
         rows.size(1),
         int(N),
         int(P),
         int(L),
         int(G),
         static_cast<const int*>(keep(levels.table(1, 1))),
         keep(rows),
         keep(contiguous_tensor(locations)),
         keep(contiguous_tensor(weights))};
  }

  // Returns `t`, whose last axis is the channels, with one row for each group.
  Padded padded(const Tensor& t, ScalarType dtype) const {
    const int64_t width = result_sizes[2] / p.groups;
    return {torch::stable::reshape(t, {t.numel() / width, width}), {0, 1}, Kernels::kUnit, dtype};
  }

  void* keep(const Tensor& t) { return kept_.emplace_back(t).data_ptr(); }

  Problem p = {};
  Sizes result_sizes;
  bool is_empty;

 private:
  std::vector<Tensor> kept_;
};

template <typename Kernels>
Tensor deformable_aggregation(Tensor features, Tensor locations, Tensor weights,
                              std::optional<Tensor> shapes, Sizes sizes) {
  Call<Kernels> call(features, locations, weights, shapes, sizes);
  Tensor result = empty(features, call.result_sizes, features.scalar_type());
  if (call.is_empty) return torch::stable::zero_(result);
  Padded padded = call.padded(result, call.p.dtype);
  call.p.result = padded.rows.data_ptr();
  Kernels::forward(call.p, padded.rows);
  padded.write_back();
  return result;
}

template <typename Kernels>
std::tuple<Tensor, Tensor, Tensor> deformable_aggregation_backward(Tensor grad, Tensor features,
                                                                   Tensor locations, Tensor weights,
                                                                   std::optional<Tensor> shapes,
                                                                   Sizes sizes,
                                                                   bool deterministic) {
  using torch::stable::zero_;
  Call<Kernels> call(features, locations, weights, shapes, sizes);
  expect_strided(grad, "grad", call.result_sizes, features.scalar_type(), features);
  Tensor grad_features = contiguous_like(features);
  Tensor grad_locations = contiguous_like(locations);
  Tensor grad_weights = contiguous_like(weights);
  if (call.is_empty) return {zero_(grad_features), zero_(grad_locations), zero_(grad_weights)};

  Problem& p = call.p;
  p.result = call.keep(call.padded(grad, p.dtype).filled());
  p.grad_locations = grad_locations.data_ptr();
  p.grad_weights = grad_weights.data_ptr();
  Padded sums = call.padded(grad_features, widened(p.dtype));
  Kernels::backward(p, sums.rows, deterministic);
  sums.write_back();
  return {grad_features, grad_locations, grad_weights};
}

}  // namespace dp::aggregation
