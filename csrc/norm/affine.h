// Folds the weight, bias, scale and shift into one weight and one bias for each sample and channel:
//
//   (x * weight + bias) * (1 + scale) + shift = x * folded_weight + folded_bias
#pragma once

#include <array>

#include "simd/launch.h"

namespace dp::norm {

// The weight and the bias, which are [channels], and the scale and the shift, [batch, channels].
using Parameters = std::array<std::optional<Tensor>, 4>;

// Its visibility is that of torch's Tensor, which it holds.
template <typename T>
class [[gnu::visibility("hidden")]] Affine {
 public:
  // The parameters may have any floating dtype and any strides.
  Affine(const Parameters& parameters, int64_t batch, int64_t channels)
      : parameters_(parameters), B(batch), C(channels) {
    read(0, 1, weight_, 1), read(1, 1, bias_, 0), read(2, B, scale_, 0), read(3, B, folded_bias, 0);
    for (int64_t row = 0; row < B * C; row += C) {
      DP_VECTORISE
      for (int64_t c = 0; c < C; ++c) {
        const T factor = 1 + scale_[row + c];
        folded_weight[row + c] = weight_[c] * factor, folded_bias[row + c] += bias_[c] * factor;
      }
    }
  }

  // Given the gradients of the folded weight and bias, appends those of the parameters that exist.
  void append_gradients(const T* of_weight, const T* of_bias, std::vector<Tensor>& grads) const {
    for (int k : {0, 1}) {
      if (!parameters_[k]) continue;
      const T* of_folded = k == 0 ? of_weight : of_bias;
      std::vector<double> sums(C);
      for (int64_t row = 0; row < B * C; row += C) {
        for (int64_t c = 0; c < C; ++c) sums[c] += of_folded[row + c] * (1 + scale_[row + c]);
      }
      grads.push_back(gradient(k, [&](int64_t, int64_t c) { return T(sums[c]); }));
    }
    if (parameters_[2]) {
      grads.push_back(gradient(2, [&](int64_t row, int64_t c) {
        return of_weight[row + c] * weight_[c] + of_bias[row + c] * bias_[c];
      }));
    }
    if (parameters_[3]) {
      grads.push_back(gradient(3, [&](int64_t row, int64_t c) { return of_bias[row + c]; }));
    }
  }

 private:
  Sizes sizes_of(int k) const { return k < 2 ? Sizes{C} : Sizes{B, C}; }

  // Copies `rows` of parameter k to `to`, or fills them with `absent` if it does not exist.
  void read(int k, int64_t rows, T* to, T absent) const {
    if (!parameters_[k]) return void(std::fill_n(to, rows * C, absent));
    const Tensor& t = *parameters_[k];
    const ScalarType dtype = t.scalar_type();
    simd::expect_strided(t, "a parameter", sizes_of(k), dtype);
    const auto strides = t.strides();
    const int64_t per_row = strides.front(), per_channel = strides.back(), count = C;
    dispatch_floating(dtype, [&](auto stored) {
      const auto* from = in<decltype(stored)>(t);
      for (int64_t b = 0; b < rows; ++b) {
        const auto* row = from + b * per_row;
        if (per_channel == 1) std::copy_n(row, count, to + b * count);
        for (int64_t c = 0; per_channel != 1 && c < count; ++c)
          to[b * count + c] = row[c * per_channel];
      }
    });
  }

  // Returns a tensor like parameter k, whose entry `row + c` is value(row, c).
  template <typename Value>
  Tensor gradient(int k, const Value& value) const {
    const ScalarType dtype = parameters_[k]->scalar_type();
    Tensor result = simd::empty_in_order(sizes_of(k), k < 2 ? Sizes{0} : Sizes{0, 1}, dtype);
    dispatch_floating(dtype, [&](auto stored) {
      auto* to = out<decltype(stored)>(result);
      for (int64_t row = 0; row < (k < 2 ? C : B * C); row += C) {
        for (int64_t c = 0; c < C; ++c) to[row + c] = value(row, c);
      }
    });
    return result;
  }

  const Parameters& parameters_;
  const int64_t B, C;
  const simd::Scratch memory_{(2 + 3 * B) * C * sizeof(T)};
  T *const weight_ = memory_.as<T>(), *const bias_ = weight_ + C, *const scale_ = bias_ + C;

 public:
  T *const folded_weight = scale_ + B * C, *const folded_bias = folded_weight + B * C;
};

}  // namespace dp::norm
