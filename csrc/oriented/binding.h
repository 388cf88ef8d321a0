// Checks the arguments of oriented_iou and allocates its results. `Kernels` is a backend that also
// has the two pairwise passes, and runs the aligned items.
#pragma once

#include "boxes/pairs.h"
#include "oriented/oriented.h"

namespace dp::oriented {

constexpr int kWidth = OrientedBox::kWidth;
using Pairwise = boxes::Pairwise<OrientedBox>;

// The gradient [batch, n, m] of a pairwise result. It may be transposed.
template <typename T>
struct Upstream {
  const T* data;
  int64_t per_sample, per_row, per_column;

  DP_HD T operator()(int64_t sample, int64_t row, int64_t column) const {
    return data[sample * per_sample + row * per_row + column * per_column];
  }
};

// Work item: the IoU of one aligned pair or, if `kBackward`, the gradient of its first box.
template <typename T, bool kBackward>
struct AlignedItem {
  const T *a, *b, *grad;
  T* result;

  DP_HD void operator()(int64_t i) const {
    const auto first = OrientedBox::load(a + i * kWidth),
               second = OrientedBox::load(b + i * kWidth);
    if constexpr (kBackward) {
      Gradient sum = {};
      if (is_near(first, second)) add_gradient(first, second, grad[i], sum);
      sum.store(first, result + i * kWidth);
    } else {
      result[i] = T(is_near(first, second) ? overlap(first, second).iou : 0);
    }
  }
};

// Calls body(problem) with the boxes of `a` and `b` unpacked.
template <typename T, typename Kernels, typename Body>
void with_pairs(const Kernels& kernels, const Tensor& a, const Tensor& b, const Body& body) {
  const Tensor rows = unpack<OrientedBox, T>(kernels, a, kWidth);
  const Tensor columns = unpack<OrientedBox, T>(kernels, b, kWidth);
  const auto sizes = boxes::pairwise<T>(a, b, kWidth);
  body(Pairwise{in<OrientedBox>(rows), in<OrientedBox>(columns), sizes.batch, sizes.n, sizes.m});
}

inline Sizes result_sizes(const Tensor& a, const Tensor& b, bool aligned) {
  return aligned ? boxes::aligned_sizes(a, b, kWidth) : boxes::pairwise_sizes(a, b, kWidth);
}

template <typename Kernels>
Tensor oriented_iou(Tensor a, Tensor b, bool aligned) {
  const Kernels kernels(a);
  Tensor iou = empty(a, result_sizes(a, b, aligned), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    if (aligned) {
      kernels.aligned(iou.numel(), AlignedItem<T, false>{in<T>(a), in<T>(b), nullptr, out<T>(iou)});
    } else {
      with_pairs<T>(kernels, a, b, [&](Pairwise p) { kernels.pairwise(p, out<T>(iou)); });
    }
  });
  return iou;
}

// Returns the gradient of `a` only. IoU is symmetric, so swapping the arguments gives that of `b`.
template <typename Kernels>
Tensor oriented_iou_backward(Tensor grad, Tensor a, Tensor b, bool aligned) {
  expect_strided(grad, "grad", result_sizes(a, b, aligned), a.scalar_type(), a);
  const Kernels kernels(a);
  Tensor grad_a = empty(a, sizes_of(a), a.scalar_type());
  dispatch_real(a, [&](auto real) {
    using T = decltype(real);
    if (aligned) {
      grad = contiguous_tensor(grad);
      const AlignedItem<T, true> item{in<T>(a), in<T>(b), in<T>(grad), out<T>(grad_a)};
      return kernels.aligned(grad.numel(), item);
    }
    with_pairs<T>(kernels, a, b, [&](Pairwise p) {
      if (grad.numel()) grad = torch::stable::reshape(grad, {p.batch, p.n, p.m});
      const int64_t last = grad.dim() - 1;
      const Upstream<T> upstream{in<T>(grad), grad.stride(0), grad.stride(last - 1),
                                 grad.stride(last)};
      kernels.pairwise_backward(p, upstream, out<T>(grad_a));
    });
  });
  return grad_a;
}

template <typename Kernels, typename Library>
void register_oriented(Library& m) {
  m.impl("oriented_iou", TORCH_BOX(&oriented_iou<Kernels>));
  m.impl("oriented_iou_backward", TORCH_BOX(&oriented_iou_backward<Kernels>));
}

}  // namespace dp::oriented
