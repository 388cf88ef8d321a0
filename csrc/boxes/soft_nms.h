// Soft NMS (Bodla et al., ICCV 2017): its rule, and the checks and results that the CPU's and the
// GPU's kernels share. Both lower a score in the same order and in float64.
#pragma once

#include "boxes/nms.h"
#include "common/tensor.h"

namespace dp::boxes {

// A box that waits to be kept.
struct Contender {
  double score;
  int64_t index;

  DP_HD bool outranks(const Contender& o) const {
    return (score > o.score) | ((score == o.score) & (index < o.index));
  }
};

// The inputs and outputs of one batched call.
template <typename T>
struct SoftNmsProblem {
  IouRule<T> rule;
  bool is_gaussian;
  double sigma, min_score;
  const T *boxes, *scores;  // [batch, count, 7] and [batch, count]
  const int64_t* labels;    // [batch, count], or null
  int64_t batch, count, max_keep;
  int64_t* kept;  // [batch, max_keep]
  T* kept_scores;
  int64_t* kept_counts;  // [batch]

  DP_HD RotatedBox64 box(int64_t b, int64_t i) const {
    return rule.template load<double>(boxes + 7 * (b * count + i));
  }
  DP_HD int64_t label(int64_t b, int64_t i) const { return labels ? labels[b * count + i] : 0; }
  DP_HD bool survives(double score) const { return score > min_score; }

  // The score of a box after one with which it has this IoU has been kept.
  DP_HD double lowered(double score, double iou) const {
    if (!rule.suppresses(iou)) return score;
    return score * (is_gaussian ? exp(-(iou * iou) / sigma) : 1 - iou);
  }

  DP_HD void write(int64_t b, int64_t place, Contender box) const {
    kept[b * max_keep + place] = box.index;
    kept_scores[b * max_keep + place] = T(box.score);
  }
  DP_HD void write_padding(int64_t b, int64_t place) const { write(b, place, {0, -1}); }
};

// The template parameter `Kernel` is the class that holds the CPU's or the GPU's kernel.
template <typename Kernel>
std::tuple<Tensor, Tensor, Tensor> soft_nms(Tensor boxes, Tensor scores,
                                            std::optional<Tensor> labels, int64_t max_keep,
                                            double iou_threshold, bool is_gaussian, double sigma,
                                            double min_score, bool in_3d) {
  const int64_t B = boxes.size(0), N = boxes.size(1);
  expect(boxes, "boxes", {B, N, 7}, boxes.scalar_type(), boxes);
  expect(scores, "scores", {B, N}, boxes.scalar_type(), boxes);
  if (labels) expect(*labels, "labels", {B, N}, ScalarType::Long, boxes);
  STD_TORCH_CHECK(iou_threshold >= 0 && sigma > 0 && min_score >= 0, "a limit is out of range");

  Tensor kept = empty(boxes, {B, max_keep}, ScalarType::Long);
  Tensor kept_scores = empty(boxes, {B, max_keep}, boxes.scalar_type());
  Tensor counts = empty(boxes, {B}, ScalarType::Long);
  dispatch_real(boxes, [&](auto real) {
    using T = decltype(real);
    const SoftNmsProblem<T> problem{{T(iou_threshold), in_3d},
                                    is_gaussian,
                                    sigma,
                                    T(min_score),
                                    in<T>(boxes),
                                    in<T>(scores),
                                    labels ? in<int64_t>(*labels) : nullptr,
                                    B,
                                    N,
                                    max_keep,
                                    out<int64_t>(kept),
                                    out<T>(kept_scores),
                                    out<int64_t>(counts)};
    Kernel(boxes).run(problem);
  });
  return {kept, kept_scores, counts};
}

}  // namespace dp::boxes
