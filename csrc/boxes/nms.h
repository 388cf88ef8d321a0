// Greedy suppression. Each kept box strikes out the later ones, so memory is linear in the count.
#pragma once

#include "boxes/iou.h"

namespace dp::boxes {

struct Suppression {
  const Solid* boxes;
  const int64_t* order;   // [B, count]: indices by falling score
  const int64_t* labels;  // [B, count], or null
  int64_t count, max_keep;
  double threshold;
  bool* struck;  // [B, count], by rank, all false at the start
  int64_t *kept, *kept_counts;

  // Sweeps sample b with `lanes` cooperating threads, which meet at `barrier()`.
  template <typename Barrier>
  DP_HD void sweep(int64_t b, int lane, int lanes, Barrier barrier) const {
    const int64_t base = b * count;
    int64_t total = 0;
    for (int64_t rank = 0; rank < count && total < max_keep; ++rank) {
      if (struck[base + rank]) continue;
      const int64_t i = at(base, rank);
      if (lane == 0) kept[b * max_keep + total] = i - base;
      ++total;
      for (int64_t later = rank + 1 + lane; later < count; later += lanes) {
        if (struck[base + later]) continue;
        const int64_t j = at(base, later);
        if (labels && labels[i] != labels[j]) continue;
        if (Overlap(boxes[i], boxes[j], true).iou() > threshold) struck[base + later] = true;
      }
      barrier();
    }
    for (int64_t k = total + lane; k < max_keep; k += lanes) kept[b * max_keep + k] = -1;
    if (lane == 0) kept_counts[b] = total;
  }

  DP_HD int64_t at(int64_t base, int64_t rank) const {
    return base + clamp<int64_t>(order[base + rank], 0, count - 1);
  }
};

}  // namespace dp::boxes
