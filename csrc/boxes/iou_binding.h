// Checks the arguments of the IoU ops and allocates their results. The template parameter `Kernels`
// is the class that holds the CPU's or the GPU's kernels.
#pragma once

#include <type_traits>

#include "boxes/metrics.h"
#include "common/tensor.h"

namespace dp::boxes {

// A pairwise problem: each of a sample's n boxes in `a` is compared with all its m boxes in `b`.
template <typename T>
struct Pairwise {
  const T *a, *b;
  int64_t batch, n, m;
};

// An aligned problem: box i of `a` is compared only with box i of `b`.
template <typename T>
struct Aligned {
  const T *a, *b;
  int64_t count;
};

// Calls `body` with the number `metric` as a compile-time constant. It may not exceed `last`.
template <Metric last, typename Body>
void dispatch_metric(int64_t metric, const Body& body) {
  if (metric == int64_t(last)) return body(std::integral_constant<Metric, last>{});
  STD_TORCH_CHECK(last != Metric::kIouBev, "unknown IoU metric");
  constexpr auto previous = static_cast<Metric>(int64_t(last) - 1);
  if constexpr (last != Metric::kIouBev) dispatch_metric<previous>(metric, body);
}

// Checks that `t` is [..., N, 7], and returns its sizes without the last axis.
inline Sizes box_sizes(const Tensor& t, const char* name, const Tensor& peer) {
  STD_TORCH_CHECK(t.dim() >= 2, name, " has the wrong shape");
  const auto all = t.sizes();
  Sizes sizes(all.begin(), all.end());
  sizes.back() = 7;
  expect(t, name, sizes, peer.scalar_type(), peer);
  sizes.pop_back();
  return sizes;
}

inline Sizes pairwise_sizes(const Tensor& a, const Tensor& b) {
  Sizes sizes = box_sizes(a, "a", a);
  const Sizes other = box_sizes(b, "b", a);
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end() - 1, other.begin(), other.end() - 1),
                  "a and b must have the same leading sizes");
  sizes.push_back(other.back());
  return sizes;
}

inline Sizes aligned_sizes(const Tensor& a, const Tensor& b) {
  const Sizes sizes = box_sizes(a, "a", a);
  STD_TORCH_CHECK(sizes == box_sizes(b, "b", a), "a and b must have the same shape");
  return sizes;
}

inline Tensor empty_like_boxes(const Tensor& t) {
  const auto sizes = t.sizes();
  return empty(t, Sizes(sizes.begin(), sizes.end()), t.scalar_type());
}

template <typename T>
Pairwise<T> pairwise(const Tensor& a, const Tensor& b) {
  const int64_t n = a.size(a.dim() - 2), m = b.size(b.dim() - 2);
  return {in<T>(a), in<T>(b), n ? a.numel() / 7 / n : 0, n, m};
}

template <typename Kernels>
Tensor pairwise_iou(Tensor a, Tensor b, int64_t metric) {
  const Kernels kernels(a);
  Tensor iou = empty(a, pairwise_sizes(a, b), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric<Metric::kIou3d>(metric, [&](Metric kind) {
      kernels.pairwise(pairwise<T>(a, b), kind == Metric::kIou3d, out<T>(iou));
    });
  });
  return iou;
}

// Returns the gradient of `a` only. IoU is symmetric, so swapping the arguments gives that of `b`.
template <typename Kernels>
Tensor pairwise_iou_backward(Tensor grad, Tensor a, Tensor b, int64_t metric) {
  expect(grad, "grad", pairwise_sizes(a, b), a.scalar_type(), a);
  const Kernels kernels(a);
  Tensor grad_a = empty_like_boxes(a);
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric<Metric::kIou3d>(metric, [&](auto kind) {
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
    dispatch_metric<Metric::kDiou3d>(metric, [&](auto kind) {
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
  Tensor grad_a = empty_like_boxes(a);
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_metric<Metric::kDiou3d>(metric, [&](auto kind) {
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
