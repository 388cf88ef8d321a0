// Checks the arguments of the NMS ops and allocates their results. The template parameter `Kernels`
// is the class that holds the CPU's or the GPU's kernels.
#pragma once

#include "boxes/nms.h"
#include "common/tensor.h"

namespace dp::boxes {

using Kept = std::tuple<Tensor, Tensor>;
using Limits = std::vector<double>;

// The arguments that all rules share. `limits` holds one rule's numbers or, if `per_label`, those
// of each label in turn.
struct NmsCall {
  Tensor records, scores;
  std::optional<Tensor> labels;
  int64_t max_keep;
  Limits limits;
  bool per_label;

  // Returns the kept indices [B, max_keep] and their counts [B]. make_rule(real, numbers) returns
  // the rule for detections that are stored in the type of `real`, from `width` of the limits.
  template <typename Kernels, typename MakeRule>
  Kept run(size_t width, const MakeRule& make_rule) const {
    const int64_t B = records.size(0), N = records.size(1);
    constexpr int64_t kWidth = decltype(make_rule(0., limits.data()))::kWidth;
    expect(records, "boxes", {B, N, kWidth}, records.scalar_type(), records);
    expect(scores, "scores", {B, N}, scores.scalar_type(), records);
    if (labels) expect(*labels, "labels", {B, N}, ScalarType::Long, records);
    STD_TORCH_CHECK(!limits.empty() && limits.size() % width == 0 &&
                        (per_label ? bool(labels) : limits.size() == width),
                    "the limits do not suit the rule or the labels");

    const Kernels kernels(records);
    const Tensor order = kernels.descending_order(scores);
    Tensor kept = empty(records, {B, max_keep}, ScalarType::Long);
    Tensor counts = empty(records, {B}, ScalarType::Long);
    dispatch_real(records, [&](auto real) {
      using Rule = decltype(make_rule(real, limits.data()));
      std::vector<Rule> rules;
      for (size_t i = 0; i < limits.size(); i += width)
        rules.push_back(make_rule(real, &limits[i]));
      const NmsProblem<Rule> problem{rules[0],
                                     per_label ? rules.data() : nullptr,
                                     int64_t(rules.size()),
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
};

template <typename Kernels>
Kept nms_by_overlap(Tensor detections, Tensor scores, std::optional<Tensor> labels,
                    int64_t max_keep, Limits limits, bool per_label, bool in_3d) {
  const NmsCall call{detections, scores, labels, max_keep, limits, per_label};
  return call.run<Kernels>(1, [=](auto real, const double* threshold) {
    using T = decltype(real);
    return IouRule<T>{T(*threshold), in_3d};
  });
}

template <typename Kernels>
Kept nms_by_center(Tensor detections, Tensor scores, std::optional<Tensor> labels, int64_t max_keep,
                   Limits limits, bool per_label) {
  const NmsCall call{detections, scores, labels, max_keep, limits, per_label};
  return call.run<Kernels>(2, [](auto real, const double* window) {
    using T = decltype(real);
    return CenterRule<T, Window<T>>{{T(window[0]), T(window[1])}};
  });
}

template <typename Kernels>
Kept nms_by_circle(Tensor detections, Tensor scores, std::optional<Tensor> labels, int64_t max_keep,
                   Limits limits, bool per_label) {
  const NmsCall call{detections, scores, labels, max_keep, limits, per_label};
  return call.run<Kernels>(1, [](auto real, const double* radius) {
    using T = decltype(real);
    return CenterRule<T, Disc<T>>{Disc<T>::of(*radius)};
  });
}

template <typename Kernels, typename Library>
void register_nms(Library& m) {
  m.impl("nms_by_overlap", TORCH_BOX(&nms_by_overlap<Kernels>));
  m.impl("nms_by_center", TORCH_BOX(&nms_by_center<Kernels>));
  m.impl("nms_by_circle", TORCH_BOX(&nms_by_circle<Kernels>));
}

}  // namespace dp::boxes
