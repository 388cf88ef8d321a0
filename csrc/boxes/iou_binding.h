// Checks and allocates for the overlap ops. `Kernels` is the CPU's or the GPU's set of kernels.
#pragma once

#include <type_traits>

#include "boxes/measures.h"
#include "common/tensor.h"

namespace dp::boxes {

// Batches of n and m boxes, where each of `a` meets all of its batch's `b`.
template <typename T>
struct Pairwise {
  const T *a, *b;
  int64_t batch, n, m;
};

// Box i of `a` meets box i of `b`.
template <typename T>
struct Aligned {
  const T *a, *b;
  int64_t count;
};

// Calls `body` with the measure of this number, as a constant, if it is at most `last`.
template <Measure last, typename Body>
void dispatch_measure(int64_t measure, const Body& body) {
  if (measure == int64_t(last)) return body(std::integral_constant<Measure, last>{});
  STD_TORCH_CHECK(last != Measure::kIouBev, "unknown measure");
  constexpr auto previous = static_cast<Measure>(int64_t(last) - 1);
  if constexpr (last != Measure::kIouBev) dispatch_measure<previous>(measure, body);
}

// The sizes before the last axis, which must hold the seven values of a box.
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
Tensor pairwise_iou(Tensor a, Tensor b, int64_t measure) {
  const Kernels kernels(a);
  Tensor iou = empty(a, pairwise_sizes(a, b), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_measure<Measure::kIou3d>(measure, [&](Measure kind) {
      kernels.pairwise(pairwise<T>(a, b), kind == Measure::kIou3d, out<T>(iou));
    });
  });
  return iou;
}

// The gradient of `a` alone: IoU is symmetric, so swapping the arguments gives the other.
template <typename Kernels>
Tensor pairwise_iou_backward(Tensor grad, Tensor a, Tensor b, int64_t measure) {
  expect(grad, "grad", pairwise_sizes(a, b), a.scalar_type(), a);
  const Kernels kernels(a);
  Tensor grad_a = empty_like_boxes(a);
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_measure<Measure::kIou3d>(measure, [&](auto kind) {
      constexpr Measure chosen = decltype(kind)::value;
      kernels.template pairwise_backward<chosen>(pairwise<T>(a, b), in<T>(grad), out<T>(grad_a));
    });
  });
  return grad_a;
}

template <typename Kernels>
Tensor aligned_iou(Tensor a, Tensor b, int64_t measure) {
  const Kernels kernels(a);
  Tensor iou = empty(a, aligned_sizes(a, b), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_measure<Measure::kDiou3d>(measure, [&](auto kind) {
      const Aligned<T> pairs{in<T>(a), in<T>(b), iou.numel()};
      kernels.template aligned<decltype(kind)::value>(pairs, out<T>(iou));
    });
  });
  return iou;
}

// The gradient of `a` alone, as above.
template <typename Kernels>
Tensor aligned_iou_backward(Tensor grad, Tensor a, Tensor b, int64_t measure) {
  expect(grad, "grad", aligned_sizes(a, b), a.scalar_type(), a);
  const Kernels kernels(a);
  Tensor grad_a = empty_like_boxes(a);
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    dispatch_measure<Measure::kDiou3d>(measure, [&](auto kind) {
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
