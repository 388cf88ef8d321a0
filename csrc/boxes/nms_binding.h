// Checks the arguments of the NMS ops and allocates their results. The template parameter `Kernels`
// is the class that holds the CPU's or the GPU's kernels.
#pragma once

#include "boxes/nms.h"
#include "common/tensor.h"

namespace dp::boxes {

using Kept = std::tuple<Tensor, Tensor>;

// Returns the kept indices [B, max_keep] and their counts [B]. `make_rule` takes a float or a
// double, and returns the rule for detections that are stored in that type.
template <typename Kernels, typename MakeRule>
Kept suppress(const Tensor& records, const Tensor& order, const std::optional<Tensor>& labels,
              int64_t max_keep, const MakeRule& make_rule) {
  const int64_t B = records.size(0), N = records.size(1);
  expect(records, "boxes", {B, N, decltype(make_rule(0.))::kWidth}, records.scalar_type(), records);
  expect(order, "order", {B, N}, ScalarType::Long, records);
  if (labels) expect(*labels, "labels", {B, N}, ScalarType::Long, records);

  const Kernels kernels(records);
  Tensor kept = empty(records, {B, max_keep}, ScalarType::Long);
  Tensor counts = empty(records, {B}, ScalarType::Long);
  dispatch_real(records, [&](auto real) {
    const NmsProblem<decltype(make_rule(real))> problem{make_rule(real),
                                                        in<decltype(real)>(records),
                                                        in<int64_t>(order),
                                                        labels ? in<int64_t>(*labels) : nullptr,
                                                        B,
                                                        N,
                                                        max_keep,
                                                        out<int64_t>(kept),
                                                        out<int64_t>(counts)};
    kernels.suppress(problem, records);
  });
  return {kept, counts};
}

template <typename Kernels>
Kept nms_by_overlap(Tensor boxes, Tensor order, std::optional<Tensor> labels, int64_t max_keep,
                    double threshold, bool in_3d) {
  return suppress<Kernels>(boxes, order, labels, max_keep, [=](auto real) {
    using T = decltype(real);
    return IouRule<T>{T(threshold), in_3d};
  });
}

template <typename Kernels>
Kept nms_by_center(Tensor centers, Tensor order, std::optional<Tensor> labels, int64_t max_keep,
                   double window_x, double window_y) {
  return suppress<Kernels>(centers, order, labels, max_keep, [=](auto real) {
    using T = decltype(real);
    return CenterRule<T>{T(window_x), T(window_y)};
  });
}

template <typename Kernels, typename Library>
void register_nms(Library& m) {
  m.impl("nms_by_overlap", TORCH_BOX(&nms_by_overlap<Kernels>));
  m.impl("nms_by_center", TORCH_BOX(&nms_by_center<Kernels>));
}

}  // namespace dp::boxes
