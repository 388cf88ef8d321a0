#pragma once

#include "boxes/nms.h"
#include "common/tensor.h"

namespace dp::boxes {

inline Sizes iou_sizes(const Tensor& a, const Tensor& b, bool aligned) {
  const int64_t B = a.size(0), N = a.size(1), M = aligned ? N : b.size(1);
  expect(a, "a", {B, N, 7}, a.scalar_type(), a);
  expect(b, "b", {B, M, 7}, a.scalar_type(), a);
  return aligned ? Sizes{B, N} : Sizes{B, N, M};
}

// Calls `body` with the element type and the unpacked pairs.
template <typename Backend, typename Body>
void with_pairs(const Backend& backend, const Tensor& a, const Tensor& b, bool aligned, bool in_3d,
                const Body& body) {
  dispatch_real(a, [&](auto real) {
    const Tensor first = unpack<Solid, decltype(real)>(backend, a, 7);
    const Tensor second = unpack<Solid, decltype(real)>(backend, b, 7);
    body(real, Pairs{in<Solid>(first), in<Solid>(second), a.size(1), b.size(1), aligned, in_3d});
  });
}

inline int64_t grain(const Pairs& pairs) { return 1 + 1024 / (1 + pairs.partners()); }

template <typename Backend>
Tensor box_iou(Tensor a, Tensor b, bool aligned, bool in_3d) {
  const Backend backend(a);
  Tensor iou = empty(a, iou_sizes(a, b, aligned), a.scalar_type());
  with_pairs(backend, a, b, aligned, in_3d, [&](auto real, Pairs pairs) {
    using T = decltype(real);
    backend.each_row(a.numel() / 7, grain(pairs), IouRow<T>{pairs, out<T>(iou)});
  });
  return iou;
}

// The gradient of `a` alone: IoU is symmetric, so swapping the arguments gives the other.
template <typename Backend>
Tensor box_iou_backward(Tensor grad, Tensor a, Tensor b, bool aligned, bool in_3d) {
  expect(grad, "grad", iou_sizes(a, b, aligned), a.scalar_type(), a);
  const Backend backend(a);
  Tensor grad_a = empty(a, {a.size(0), a.size(1), 7}, a.scalar_type());
  with_pairs(backend, a, b, aligned, in_3d, [&](auto real, Pairs pairs) {
    using T = decltype(real);
    backend.each(a.numel() / 7, grain(pairs), IouGradient<T>{pairs, in<T>(grad), out<T>(grad_a)});
  });
  return grad_a;
}

template <typename Backend, void (*sweep)(const Backend&, int64_t, const Suppression&)>
std::tuple<Tensor, Tensor> batched_nms_3d(Tensor boxes, Tensor order, std::optional<Tensor> labels,
                                          double threshold, int64_t max_keep) {
  const int64_t B = boxes.size(0), N = boxes.size(1);
  expect(boxes, "boxes", {B, N, 7}, ScalarType::Double, boxes);
  expect(order, "order", {B, N}, ScalarType::Long, boxes);
  if (labels) expect(*labels, "labels", {B, N}, ScalarType::Long, boxes);

  const Backend backend(boxes);
  const Tensor solids = unpack<Solid, double>(backend, boxes, 7);
  Tensor struck = zeros(boxes, {B, N}, ScalarType::Bool);
  Tensor kept = empty(boxes, {B, max_keep}, ScalarType::Long);
  Tensor counts = empty(boxes, {B}, ScalarType::Long);
  sweep(backend, B,
        {in<Solid>(solids), in<int64_t>(order), labels ? in<int64_t>(*labels) : nullptr, N,
         max_keep, threshold, out<bool>(struck), out<int64_t>(kept), out<int64_t>(counts)});
  return {kept, counts};
}

}  // namespace dp::boxes
