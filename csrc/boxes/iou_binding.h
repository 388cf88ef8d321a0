// Checks the arguments of the IoU ops and allocates their results. The template parameter `Kernels`
// is the class that holds the CPU's or the GPU's kernels.
#pragma once

#include <type_traits>

#include "boxes/metrics.h"
#include "boxes/pairs.h"

namespace dp::boxes {

// An aligned problem: box i of `a` is compared only with box i of `b`.
template <typename T>
struct Aligned {
  const T *a, *b;
  int64_t count;
};

// Calls `body` with the number `metric` as a compile-time constant. It must be one of `kinds`.
template <Metric... kinds, typename Body>
void dispatch_among(int64_t metric, const Body& body) {
  const bool is_known =
      ((metric == int64_t(kinds) && (body(std::integral_constant<Metric, kinds>{}), true)) || ...);
  STD_TORCH_CHECK(is_known, "unknown IoU metric");
}

// The metrics that have a pairwise form, and any `more`.
template <Metric... more, typename Body>
void dispatch_metric(int64_t metric, const Body& body) {
  dispatch_among<Metric::kIouBev, Metric::kIou3d, Metric::kAreaBev, Metric::kVolume3d, more...>(
      metric, body);
}

template <typename Kernels>
Tensor pairwise_iou(Tensor a, Tensor b, int64_t metric) {
  const Kernels kernels(a);
  Tensor iou = empty(a, pairwise_sizes(a, b), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric(metric, [&](auto kind) {
      constexpr Metric chosen = decltype(kind)::value;
      kernels.template pairwise<is_ratio(chosen)>(pairwise<T>(a, b), is_3d(chosen), out<T>(iou));
    });
  });
  return iou;
}

// Returns the gradient of `a` only. IoU is symmetric, so swapping the arguments gives that of `b`.
template <typename Kernels>
Tensor pairwise_iou_backward(Tensor grad, Tensor a, Tensor b, int64_t metric) {
  expect(grad, "grad", pairwise_sizes(a, b), a.scalar_type(), a);
  const Kernels kernels(a);
  Tensor grad_a = empty(a, sizes_of(a), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric(metric, [&](auto kind) {
      constexpr Metric chosen = decltype(kind)::value;
      kernels.template pairwise_backward<chosen>(pairwise<T>(a, b), in<T>(grad), out<T>(grad_a));
    });
  });
  return grad_a;
}

template <typename Kernels>
Tensor aligned_iou(Tensor a, Tensor b, int64_t metric) {
  const Kernels kernels(a);
  Tensor iou = empty(a, aligned_sizes(a, b), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric<Metric::kGiou3d, Metric::kDiou3d>(metric, [&](auto kind) {
      const Aligned<T> pairs{in<T>(a), in<T>(b), iou.numel()};
      kernels.template aligned<decltype(kind)::value>(pairs, out<T>(iou));
    });
  });
  return iou;
}

// Returns the gradient of `a` only, as pairwise_iou_backward does.
template <typename Kernels>
Tensor aligned_iou_backward(Tensor grad, Tensor a, Tensor b, int64_t metric) {
  expect(grad, "grad", aligned_sizes(a, b), a.scalar_type(), a);
  const Kernels kernels(a);
  Tensor grad_a = empty(a, sizes_of(a), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric<Metric::kGiou3d, Metric::kDiou3d>(metric, [&](auto kind) {
      const Aligned<T> pairs{in<T>(a), in<T>(b), grad.numel()};
      kernels.template aligned_backward<decltype(kind)::value>(pairs, in<T>(grad), out<T>(grad_a));
    });
  });
  return grad_a;
}

template <typename Kernels, typename Library>
void register_iou(Library& m) {
  m.impl("pairwise_iou", TORCH_BOX(&pairwise_iou<Kernels>));
  m.impl("pairwise_iou_backward", TORCH_BOX(&pairwise_iou_backward<Kernels>));
  m.impl("aligned_iou", TORCH_BOX(&aligned_iou<Kernels>));
  m.impl("aligned_iou_backward", TORCH_BOX(&aligned_iou_backward<Kernels>));
}

}  // namespace dp::boxes
