// Checks the arguments of deformable attention and allocates its results. dp_kernels/deformable.py
// has the signatures.
#pragma once

#include "deformable/levels.h"

namespace dp::deformable {

// A row is the channels of one head at one pixel, or for one query.
struct Problem {
  ScalarType dtype;
  int64_t batch, pixels, queries, channels;
  int heads, points, points_per_level;  // `points` counts a head's samples on all levels
  // For each of a query's heads * points samples: its level's size, and its first row of `value`.
  const int *heights, *widths, *first_rows;
  const void *value, *locations, *weights;
  void* result;  // or, in the backward pass, its gradient
  void *grad_locations, *grad_weights;
};

inline const Sizes kRowMajor = {0, 1, 2, 3};

// A checked problem, and the tensors that it points into. `Kernels` has the device's `Backend`, the
// `kUnit` to which it pads rows, and its two passes.
template <typename Kernels>
class Call {
 public:
  Call(const Tensor& value, const Tensor& locations, const Tensor& weights,
       const std::optional<Tensor>& shapes, const Sizes& sizes) {
    STD_TORCH_CHECK(value.dim() == 4 && weights.dim() == 5, "value or weights has the wrong shape");
    const int64_t B = value.size(0), S = value.size(1), heads = value.size(2), Q = weights.size(1);
    const int64_t L = weights.size(3), P = weights.size(4), samples = heads * L * P;
    const ScalarType dtype = value.scalar_type();
    expect_strided(locations, "locations", {B, Q, heads, L, P, 2}, widened(dtype), value);
    expect_strided(weights, "weights", {B, Q, heads, L, P}, widened(dtype), value);
    STD_TORCH_CHECK(greater(S * heads, samples + 8) <= INT32_MAX && value.size(3) <= 1 << 28,
                    "there are too many pixels, points or channels");
    const Levels<Kernels> levels("deformable_attention", value, S, L, shapes, sizes);
    result_rows = {B, Q, heads, value.size(3)};
    is_empty = !value.size(3) || !weights.numel();
    if (is_empty) return;

    const int* table = static_cast<const int*>(keep(levels.table(heads, P)));
    const Tensor rows = Padded::input(value, kRowMajor, Kernels::kUnit);
    p = {dtype,
         B,
         S,
         Q,
         rows.size(3),
         int(heads),
         int(L * P),
         int(P),
         table,
         table + samples,
         table + 2 * samples,
         keep(rows),
         keep(contiguous_tensor(locations)),
         keep(contiguous_tensor(weights))};
  }

  void* keep(const Tensor& t) { return kept_.emplace_back(t).data_ptr(); }

  Problem p = {};
  Sizes result_rows;
  bool is_empty;

 private:
  std::vector<Tensor> kept_;
};

template <typename Kernels>
Tensor deformable_attention(Tensor value, Tensor locations, Tensor weights,
                            std::optional<Tensor> shapes, Sizes sizes) {
  Call<Kernels> call(value, locations, weights, shapes, sizes);
  const Sizes& n = call.result_rows;
  Tensor result = empty(value, {n[0], n[1], n[2] * n[3]}, value.scalar_type());
  if (call.is_empty) return torch::stable::zero_(result);
  Padded padded(torch::stable::view(result, n), kRowMajor, Kernels::kUnit, call.p.dtype);
  call.p.result = padded.rows.data_ptr();
  Kernels::forward(call.p, padded.rows);
  padded.write_back();
  return result;
}

template <typename Kernels>
std::tuple<Tensor, Tensor, Tensor> deformable_attention_backward(Tensor grad, Tensor value,
                                                                 Tensor locations, Tensor weights,
                                                                 std::optional<Tensor> shapes,
                                                                 Sizes sizes, bool deterministic) {
  using torch::stable::zero_;
  Call<Kernels> call(value, locations, weights, shapes, sizes);
  const Sizes& n = call.result_rows;
  expect_strided(grad, "grad", {n[0], n[1], n[2] * n[3]}, value.scalar_type(), value);
  Tensor grad_value = contiguous_like(value);
  Tensor grad_locations = contiguous_like(locations);
  Tensor grad_weights = contiguous_like(weights);
  if (call.is_empty) return {zero_(grad_value), zero_(grad_locations), zero_(grad_weights)};

  Problem& p = call.p;
  p.result = call.keep(Padded::input(torch::stable::reshape(grad, n), kRowMajor, Kernels::kUnit));
  p.grad_locations = grad_locations.data_ptr(), p.grad_weights = grad_weights.data_ptr();
  Padded sums(grad_value, kRowMajor, Kernels::kUnit, widened(p.dtype));
  Kernels::backward(p, sums.rows, deterministic);
  sums.write_back();
  return {grad_value, grad_locations, grad_weights};
}

}  // namespace dp::deformable
