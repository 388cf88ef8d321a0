// Folds the weight, bias, scale and shift into one weight and one bias for each sample and channel:
//
//   (x * weight + bias) * (1 + scale) + shift = x * folded_weight + folded_bias
//
// It gives the input's bias the same shape, and turns gradients of that shape into the parameters'.
#pragma once

#include <array>

#include "simd/launch.h"

namespace dp::norm {

// Those before the scale are [channels], and the others are [batch, channels].
enum Parameter { kInputBias, kWeight, kBias, kScale, kShift, kParameters };
using Parameters = std::array<std::optional<Tensor>, kParameters>;

// Its visibility is that of torch's Tensor, which it holds.
template <typename T>
class [[gnu::visibility("hidden")]] Affine {
 public:
  // The parameters may have any floating dtype and any strides.
  Affine(const Parameters& parameters, int64_t batch, int64_t channels)
      : parameters_(parameters), B(batch), C(channels) {
    if (parameters_[kInputBias]) read(kInputBias, B, input_bias_, 0);
    read(kWeight, 1, weight_, 1);
    read(kBias, 1, bias_, 0);
    read(kScale, B, scale_, 0);
    read(kShift, B, folded_bias, 0);
    for (int64_t row = 0; row < B * C; row += C) {
      DP_VECTORISE
      for (int64_t c = 0; c < C; ++c) {
        const T factor = 1 + scale_[row + c];
        folded_weight[row + c] = weight_[c] * factor, folded_bias[row + c] += bias_[c] * factor;
      }
    }
  }

  // Returns the input's bias as [batch, channels], or null if there is none.
  const T* input_bias() const { return parameters_[kInputBias] ? input_bias_ : nullptr; }

  // Appends the gradients of the parameters that exist, given each sample's gradients of the
  // input's bias and of the folded weight and bias.
  void append_gradients(const T* of_input_bias, const T* of_weight, const T* of_bias,
                        std::vector<Tensor>& grads) const {
    if (parameters_[kInputBias]) {
      grads.push_back(summed_gradient(kInputBias, [&](int64_t i) { return of_input_bias[i]; }));
    }
    for (Parameter k : {kWeight, kBias}) {
      if (!parameters_[k]) continue;
      const T* of_folded = k == kWeight ? of_weight : of_bias;
      grads.push_back(
          summed_gradient(k, [&](int64_t i) { return of_folded[i] * (1 + scale_[i]); }));
    }
    if (parameters_[kScale]) {
      grads.push_back(gradient(kScale, [&](int64_t row, int64_t c) {
        return of_weight[row + c] * weight_[c] + of_bias[row + c] * bias_[c];
      }));
    }
    if (parameters_[kShift]) {
      grads.push_back(gradient(kShift, [&](int64_t row, int64_t c) { return of_bias[row + c]; }));
    }
  }

 private:
  Sizes sizes_of(Parameter k) const { return k < kScale ? Sizes{C} : Sizes{B, C}; }

  // Copies `rows` of parameter k to `to`, or fills them with `absent` if it does not exist.
  void read(Parameter k, int64_t rows, T* to, T absent) const {
    if (!parameters_[k]) return void(std::fill_n(to, rows * C, absent));
    const Tensor& t = *parameters_[k];
    const ScalarType dtype = t.scalar_type();
    simd::expect_strided(t, "a parameter", sizes_of(k), dtype);
    const auto strides = t.strides();
    const int64_t per_row = k < kScale ? 0 : strides.front();
    const int64_t per_channel = strides.back();
    const int64_t count = C;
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
  Tensor gradient(Parameter k, const Value& value) const {
    const ScalarType dtype = parameters_[k]->scalar_type();
    Tensor result = simd::empty_in_order(sizes_of(k), k < kScale ? Sizes{0} : Sizes{0, 1}, dtype);
    dispatch_floating(dtype, [&](auto stored) {
      auto* to = out<decltype(stored)>(result);
      for (int64_t row = 0; row < (k < kScale ? C : B * C); row += C) {
        for (int64_t c = 0; c < C; ++c) to[row + c] = value(row, c);
      }
    });
    return result;
  }

  // Returns a tensor like parameter k, which is the sum of value(row + c) over the rows.
  template <typename Value>
  Tensor summed_gradient(Parameter k, const Value& value) const {
    std::vector<double> sums(C);
    for (int64_t row = 0; row < B * C; row += C) {
      for (int64_t c = 0; c < C; ++c) sums[c] += value(row + c);
    }
    return gradient(k, [&](int64_t, int64_t c) { return T(sums[c]); });
  }

  const Parameters& parameters_;
  const int64_t B, C;
  const simd::Scratch memory_{(2 + 4 * B) * C * sizeof(T)};
  T *const weight_ = memory_.as<T>(), *const bias_ = weight_ + C, *const scale_ = bias_ + C;
  T* const input_bias_ = scale_ + B * C;

 public:
  T *const folded_weight = input_bias_ + B * C, *const folded_bias = folded_weight + B * C;
};

}  // namespace dp::norm
