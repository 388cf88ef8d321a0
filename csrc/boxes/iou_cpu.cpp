// Overlaps on the CPU: float64 throughout, a vector of pairs at a time.
#include <memory>

#include "boxes/iou_binding.h"
#include "boxes/strip.h"
#include "common/cpu.h"

namespace dp::boxes {
namespace {

// A work item covers up to this many pairs, whose columns stay in the first-level cache.
constexpr int64_t kTileRows = 32, kTileStrips = 8;

struct CpuKernels : Cpu {
  using Cpu::Cpu;

  // Each batch of `b` in strips of its own.
  template <typename T>
  std::unique_ptr<Strip[]> columns(const Pairwise<T>& job, bool in_3d) const {
    const int64_t strips = ceil_div(job.m, kStrip);
    std::unique_ptr<Strip[]> all(new Strip[job.batch * strips]);
    each(job.batch * strips, 4, [=, all = all.get()](int64_t i) {
      const int64_t first = i % strips * kStrip;
      all[i].load(job.b + (i / strips * job.m + first) * 7, job.m - first, in_3d);
    });
    return all;
  }

  template <typename T>
  void pairwise(const Pairwise<T>& job, bool in_3d, T* result) const {
    const auto owner = columns(job, in_3d);
    const int64_t strips = ceil_div(job.m, kStrip), bands = ceil_div(job.n, kTileRows);
    each(job.batch * bands, 1 + 8 / (1 + strips), [=, all = owner.get()](int64_t item) {
      const int64_t batch = item / bands, top = batch * job.n + item % bands * kTileRows;
      const int64_t rows = lesser(kTileRows, (batch + 1) * job.n - top);
      Exact band[kTileRows];
      for (int64_t r = 0; r < rows; ++r) band[r] = Exact::load(job.a + (top + r) * 7, in_3d);

      for (int64_t left = 0; left < strips; left += kTileStrips) {
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t k = left; k < lesser(left + kTileStrips, strips); ++k) {
            write_strip(band[r], all[batch * strips + k], job.m - k * kStrip,
                        result + (top + r) * job.m + k * kStrip);
          }
        }
      }
    });
  }

  template <typename T>
  static void write_strip(const Exact a, const Strip& strip, int64_t count, T* result) {
    alignas(64) double values[kStrip];
    DP_VECTORISE
    for (int i = 0; i < kStrip; ++i) values[i] = 0;
    for (uint64_t near = strip.near(a.disc); near;) {
      const int first = Strip::take_group(near);
      DP_VECTORISE
      for (int i = 0; i < kLanes; ++i) values[first + i] = iou(a, strip[first + i]);
    }
    for (int i = 0; i < lesser<int64_t>(count, kStrip); ++i) result[i] = T(values[i]);
  }

  // Field by field, the gradient of each a(i) against b[first + i].
  template <Measure kind, typename First, int count>
  static void differentiate(const First& a, const Strip& b, int first, double (&fields)[7][count]) {
    DP_VECTORISE
    for (int i = 0; i < count; ++i) {
      const Measured<double> pair = measure<kind>(a(i), b[first + i]);
      DP_UNROLL
      for (int f = 0; f < 7; ++f) fields[f][i] = pair.gradient[f];
    }
  }

  // Each lane keeps its own sums, so the result does not depend on the instruction set.
  template <Measure kind, typename T>
  void pairwise_backward(const Pairwise<T>& job, const T* grad, T* grad_a) const {
    constexpr bool in_3d = kind == Measure::kIou3d;
    const auto owner = columns(job, in_3d);
    const int64_t strips = ceil_div(job.m, kStrip);
    each(job.batch * job.n, 1 + 64 / (1 + strips), [=, all = owner.get()](int64_t row) {
      const Exact a = Exact::load(job.a + row * 7, in_3d);
      double sums[7][kLanes] = {};
      for (int64_t k = 0; k < strips; ++k) {
        const Strip& strip = all[row / job.n * strips + k];
        const uint64_t wanted = strip.near(a.disc);
        for (uint64_t near = wanted; near;) {
          const int first = Strip::take_group(near);
          double weights[kLanes];
          for (int i = 0; i < kLanes; ++i) {
            weights[i] = wanted >> (first + i) & 1 ? grad[row * job.m + k * kStrip + first + i] : 0;
          }
          double gradients[7][kLanes];
          differentiate<kind>([&](int) { return a; }, strip, first, gradients);
          for (int f = 0; f < 7; ++f) {
            DP_VECTORISE
            for (int i = 0; i < kLanes; ++i) {
              sums[f][i] += Measured<double>::weighted(gradients[f][i], weights[i]);
            }
          }
        }
      }
      for (int f = 0; f < 7; ++f) {
        double sum = 0;
        for (const double part : sums[f]) sum += part;
        grad_a[row * 7 + f] = T(sum);
      }
    });
  }

  // Calls body(a, b, first, count) on strips of the pairs from `first`.
  template <Measure kind, typename T, typename Body>
  void each_strip(const Aligned<T>& job, const Body& body) const {
    each(ceil_div(job.count, kStrip), 8, [=](int64_t item) {
      const int64_t first = item * kStrip, count = lesser<int64_t>(job.count - first, kStrip);
      Strip a, b;
      a.load(job.a + first * 7, count, kind != Measure::kIouBev);
      b.load(job.b + first * 7, count, kind != Measure::kIouBev);
      body(a, b, first, count);
    });
  }

  template <Measure kind, typename T>
  void aligned(const Aligned<T>& job, T* result) const {
    each_strip<kind>(job, [=](const Strip& a, const Strip& b, int64_t first, int64_t count) {
      double values[kStrip];
      DP_VECTORISE
      for (int i = 0; i < kStrip; ++i) values[i] = measure<kind>(a[i], b[i]).value;
      for (int i = 0; i < count; ++i) result[first + i] = T(values[i]);
    });
  }

  template <Measure kind, typename T>
  void aligned_backward(const Aligned<T>& job, const T* grad, T* grad_a) const {
    each_strip<kind>(job, [=](const Strip& a, const Strip& b, int64_t first, int64_t count) {
      double gradients[7][kStrip];
      differentiate<kind>([&](int i) { return a[i]; }, b, 0, gradients);
      for (int i = 0; i < count; ++i) {
        for (int f = 0; f < 7; ++f) {
          grad_a[(first + i) * 7 + f] =
              T(Measured<double>::weighted(gradients[f][i], grad[first + i]));
        }
      }
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("pairwise_iou(Tensor a, Tensor b, int measure) -> Tensor");
  m.def("pairwise_iou_backward(Tensor grad, Tensor a, Tensor b, int measure) -> Tensor");
  m.def("aligned_iou(Tensor a, Tensor b, int measure) -> Tensor");
  m.def("aligned_iou_backward(Tensor grad, Tensor a, Tensor b, int measure) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) { register_iou<CpuKernels>(m); }

}  // namespace dp::boxes
