// Group normalisation, its modulation and SiLU. dp_kernels/triton/norm_kernels.py is the GPU's
// twin.
//
// Each value becomes z = (x - center) * gain + offset, by its channel's coefficients. The centre is
// the group's mean as a T, and what that rounds off goes into the offset. So a mean far larger than
// the spread costs no accuracy.
#pragma once

#include <cstring>

#include "norm/tiles.h"

namespace dp::norm {

inline double sigmoid(double z) { return 1 / (1 + exp(-z)); }

// The C library's exponential would keep the loops from vectorising.
inline float sigmoid(float z) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the integer in the low bits
  const float x = -fabsf(z), rounded = x * float(M_LOG2E) + kRounder, n = rounded - kRounder;
  const float r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, r2 = r * r;  // x - n ln 2
  const float high = (1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720);
  const float series = (1 + r) + r2 * ((0.5f + r * (1.f / 6)) + r2 * high);
  uint32_t bits;
  float power;
  memcpy(&bits, &rounded, 4);
  bits = (bits + 127) << 23;
  memcpy(&power, &bits, 4);
  const float small = x > -87 ? series * power : 0;  // exp(-|z|)
  return (z < 0 ? small : 1) / (1 + small);
}

template <typename Stored, bool silu>
struct Norm {
  using T = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
  struct Sums {
    double first = 0, second = 0;
  };

  Cpu cpu;
  Layout layout;
  int64_t groups;
  const Stored* x;
  const double *weight, *bias;  // [channels], or null
  const double *scale, *shift;  // [batch, channels], or null
  double* stats;                // [batch, groups, 2]: the mean, and 1 / the standard deviation

  const int64_t count = layout.batch * layout.channels, width = layout.channels / groups;
  std::vector<T> centers = {}, gains = {}, offsets = {};

  void forward(double eps, Stored* y) {
    measure(eps);
    find_coefficients();
    for_each_tile<T, 3>(cpu, layout, [&](auto& task) {
      const T *center = task.spread(0, centers), *gain = task.spread(1, gains);
      const T* offset = task.spread(2, offsets);
      task.each([=, x = x](int64_t i, int64_t lane) {
        const T z = (T(x[i]) - center[lane]) * gain[lane] + offset[lane];
        y[i] = silu ? z * sigmoid(z) : z;
      });
    });
  }

  // `grads` is [4, batch, channels]: each sample's gradients of weight, bias, scale and shift.
  void backward(const Stored* grad_y, Stored* grad_x, T* grads) {
    find_coefficients();
    std::vector<Sums> partials(layout.tasks * layout.mixed);
    for_each_tile<T, 5>(cpu, layout, [&](auto& task) {
      const auto slope = slope_of_z(task, grad_y);
      T *first = task.zeros(3), *second = task.zeros(4);
      task.each([=](int64_t i, int64_t lane) {
        const auto [centered, grad_z] = slope(i, lane);
        first[lane] += grad_z, second[lane] += grad_z * centered;
      });
      task.each_lane([&](int64_t lane, int64_t, int64_t at) {
        partials[at].first += first[lane], partials[at].second += second[lane];
      });
    });

    std::vector<T> per_centered(count), constants(count);
    for (int64_t g = 0; g < count / width; ++g) {
      const double inverse = stats[2 * g + 1], rest = stats[2 * g] - centers[g * width];
      Sums group;
      for (int64_t c = g * width; c < (g + 1) * width; ++c) {
        Sums own = total(partials, c);
        own.second = (own.second - rest * own.first) * inverse;  // against the normalised x
        const double w = weight_of(c), stretch = stretch_of(c);
        grads[c] = stretch * own.second, grads[count + c] = stretch * own.first;
        grads[2 * count + c] = w * own.second + bias_of(c) * own.first;
        grads[3 * count + c] = own.first;
        group.first += w * stretch * own.first, group.second += w * stretch * own.second;
      }
      const double share = inverse / (width * layout.pixels);
      const double slope = -share * inverse * group.second;
      std::fill_n(&per_centered[g * width], width, T(slope));
      std::fill_n(&constants[g * width], width, T(-share * group.first - slope * rest));
    }

    for_each_tile<T, 5>(cpu, layout, [&](auto& task) {
      const auto slope = slope_of_z(task, grad_y);
      const T *gain = task.lanes(1), *per = task.spread(3, per_centered);
      const T* constant = task.spread(4, constants);
      task.each([=](int64_t i, int64_t lane) {
        const auto [centered, grad_z] = slope(i, lane);
        grad_x[i] = grad_z * gain[lane] + (centered * per[lane] + constant[lane]);
      });
    });
  }

  double weight_of(int64_t c) const { return weight ? weight[c % layout.channels] : 1; }
  double bias_of(int64_t c) const { return bias ? bias[c % layout.channels] : 0; }
  double stretch_of(int64_t c) const { return scale ? 1 + scale[c] : 1; }

  Sums total(const std::vector<Sums>& partials, int64_t c) const {
    Sums sum;
    for (int64_t part = 0; part < layout.tasks_per_plane; ++part) {
      const Sums& one = partials[layout.partial(c, part)];
      sum.first += one.first, sum.second += one.second;
    }
    return sum;
  }

  // A lane sums about its own mean. Those sums then move, in float64, to the group's first value.
  void measure(double eps) {
    std::vector<T> origins(count);
    for (int64_t c = 0; c < count; ++c) {
      const int64_t leader = c / width * width;
      origins[c] = T(x[leader / layout.mixed * layout.plane + leader % layout.mixed]);
    }
    std::vector<Sums> partials(layout.tasks * layout.mixed);
    for_each_tile<T, 4>(cpu, layout, [&](auto& task) {
      T *pivot = task.zeros(0), *first = task.zeros(1), *second = task.zeros(2);
      task.each([=, x = x](int64_t i, int64_t lane) { pivot[lane] += T(x[i]); });
      task.each_lane([&](int64_t lane, int64_t n, int64_t) { pivot[lane] /= n; });
      task.each([=, x = x](int64_t i, int64_t lane) {
        const T d = T(x[i]) - pivot[lane];
        first[lane] += d, second[lane] += d * d;
      });
      const T* origin = task.spread(3, origins);
      task.each_lane([&](int64_t lane, int64_t n, int64_t at) {
        const double d = double(pivot[lane]) - origin[lane];
        partials[at].first += first[lane] + n * d;
        partials[at].second += second[lane] + d * (2 * first[lane] + n * d);
      });
    });
    for (int64_t g = 0; g < count / width; ++g) {
      Sums group;
      for (int64_t c = g * width; c < (g + 1) * width; ++c) {
        const Sums own = total(partials, c);
        group.first += own.first, group.second += own.second;
      }
      const double n = width * layout.pixels, mean = group.first / n;
      stats[2 * g] = origins[g * width] + mean;
      stats[2 * g + 1] = 1 / sqrt(greater(0., group.second / n - mean * mean) + eps);
    }
  }

  void find_coefficients() {
    for (int64_t c = 0; c < count; ++c) {
      const double mean = stats[c / width * 2], stretch = stretch_of(c);
      const double gain = stats[c / width * 2 + 1] * weight_of(c) * stretch;
      centers.push_back(mean);
      gains.push_back(gain);
      offsets.push_back(bias_of(c) * stretch + (shift ? shift[c] : 0) - (mean - centers[c]) * gain);
    }
  }

  // A function from an index and its lane to x - center, and the gradient of z.
  template <typename AnyTask>
  auto slope_of_z(AnyTask& task, const Stored* grad_y) const {
    const T *center = task.spread(0, centers), *gain = task.spread(1, gains);
    const T* offset = task.spread(2, offsets);
    return [=, x = x](int64_t i, int64_t lane) {
      const T centered = T(x[i]) - center[lane], z = centered * gain[lane] + offset[lane];
      const T s = silu ? sigmoid(z) : 1;
      return std::pair(centered, silu ? T(grad_y[i]) * s * (1 + z * (1 - s)) : T(grad_y[i]));
    };
  }
};

}  // namespace dp::norm
