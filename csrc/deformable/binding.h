// Checks the arguments of deformable attention and allocates its results. dp_kernels/deformable.py
// has the signatures.
#pragma once

#include "common/strided.h"

namespace dp::deformable {

constexpr int kMaxLevels = 64;
constexpr int64_t kMaxSide = 1 << 22;  // float32 still holds half pixels exactly up to here
constexpr int kInvalid = -1;

// Each level's (H, W). They are passed by value unless they are already in a GPU's memory.
struct Shapes {
  const int64_t* on_device;
  int64_t listed[2 * kMaxLevels];
  int levels;

  DP_HD int64_t operator[](int i) const { return on_device ? on_device[i] : listed[i]; }

  // Returns the first pixel of a level, or kInvalid unless all levels have `pixels` together.
  DP_HD int64_t start(int level, int64_t pixels) const {
    int64_t total = 0, first = 0;
    for (int i = 0; i < levels; ++i) {
      const int64_t height = (*this)[2 * i], width = (*this)[2 * i + 1];
      if (lesser(height, width) < 0 || greater(height, width) > kMaxSide) return kInvalid;
      first = i == level ? total : first, total += height * width;
    }
    return total == pixels ? first : kInvalid;
  }
};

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

// Work item: describes the level of one of a query's samples.
struct DescribeSample {
  Shapes shapes;
  int64_t pixels;
  int heads, points;
  int *heights, *widths, *first_rows;

  DP_HD void operator()(int64_t i) const {
    const int level = i % points / (points / shapes.levels);
    const int64_t start = shapes.start(level, pixels);
    const bool is_valid = start != kInvalid;
    heights[i] = is_valid ? shapes[2 * level] : 0, widths[i] = is_valid ? shapes[2 * level + 1] : 0;
    first_rows[i] = is_valid ? start * heads + i / points : kInvalid;
  }
};

inline const Sizes kRowMajor = {0, 1, 2, 3};

// A checked problem, and the tensors that it points into. `Kernels` has the device's `Backend`, its
// `row_unit`, and its two passes.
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
    STD_TORCH_CHECK(
        L <= kMaxLevels && greater(S * heads, samples + 8) <= INT32_MAX && value.size(3) <= 1 << 28,
        "there are too many levels, pixels, points or channels");
    const Shapes levels = read_shapes(value, shapes, sizes, L);
    result_rows = {B, Q, heads, value.size(3)};
    is_empty = !value.size(3) || !weights.numel();
    if (is_empty) return;

    const Tensor table = empty(value, {3, samples}, ScalarType::Int);
    int *heights = out<int>(table), *widths = heights + samples, *first_rows = widths + samples;
    const DescribeSample describe{levels, S, int(heads), int(L * P), heights, widths, first_rows};
    typename Kernels::Backend(value).each(samples, 1 << 14, describe);
    unit = Kernels::row_unit(value.size(3), double(Q) * L * P / S);
    const Tensor rows = Padded::input(value, kRowMajor, unit);
    keep(table);
    p = {dtype,
         B,
         S,
         Q,
         rows.size(3),
         int(heads),
         int(L * P),
         int(P),
         heights,
         widths,
         first_rows,
         keep(rows),
         keep(contiguous_tensor(locations)),
         keep(contiguous_tensor(weights))};
  }

  void* keep(const Tensor& t) { return kept_.emplace_back(t).data_ptr(); }

  Problem p = {};
  Sizes result_rows;
  int64_t unit = 1;  // rows are padded to a multiple of this many channels
  bool is_empty;

 private:
  Shapes read_shapes(const Tensor& value, const std::optional<Tensor>& shapes, Sizes sizes,
                     int64_t levels) {
    Shapes read = {nullptr, {}, int(levels)};
    if (shapes) {
      expect_strided(*shapes, "shapes", {levels, 2}, ScalarType::Long,
                     shapes->is_cpu() ? *shapes : value);
      const auto* given = static_cast<const int64_t*>(keep(contiguous_tensor(*shapes)));
      if (Kernels::kIsGpu && shapes->device() == value.device())
        return read.on_device = given, read;
      sizes.assign(given, given + 2 * levels);
    }
    STD_TORCH_CHECK(int64_t(sizes.size()) == 2 * levels, "shapes has the wrong length");
    std::copy(sizes.begin(), sizes.end(), read.listed);
    STD_TORCH_CHECK(
        read.start(0, value.size(1)) != kInvalid,
        "deformable_attention: shapes must hold sizes from 0 to 2^22 whose products H*W "
        "add up to the ",
        value.size(1), " pixels of value");
    return read;
  }

  std::vector<Tensor> kept_;
};

template <typename Kernels>
Tensor deformable_attention(Tensor value, Tensor locations, Tensor weights,
                            std::optional<Tensor> shapes, Sizes sizes) {
  Call<Kernels> call(value, locations, weights, shapes, sizes);
  const Sizes& n = call.result_rows;
  Tensor result = empty(value, {n[0], n[1], n[2] * n[3]}, value.scalar_type());
  if (call.is_empty) return torch::stable::zero_(result);
  Padded padded(torch::stable::view(result, n), kRowMajor, call.unit, call.p.dtype);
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
  const auto like = [](const Tensor& t) { return empty(t, sizes_of(t), t.scalar_type()); };
  Tensor grad_value = like(value), grad_locations = like(locations), grad_weights = like(weights);
  if (call.is_empty) return {zero_(grad_value), zero_(grad_locations), zero_(grad_weights)};

  Problem& p = call.p;
  p.result = call.keep(Padded::input(torch::stable::reshape(grad, n), kRowMajor, call.unit));
  p.grad_locations = grad_locations.data_ptr(), p.grad_weights = grad_weights.data_ptr();
  Padded sums(grad_value, kRowMajor, call.unit, widened(p.dtype));
  Kernels::backward(p, sums.rows, deterministic);
  sums.write_back();
  return {grad_value, grad_locations, grad_weights};
}

}  // namespace dp::deformable
