// Applies an NMS rule to one box and several others at once, in one vector loop on the CPU.
#pragma once

#include <utility>

#include "boxes/nms.h"
#include "boxes/soa_block.h"

namespace dp::boxes {

template <typename Rule>
class ComparisonBatch {
 public:
  // Counts of the work done, from which the caller estimates the cost of what remains.
  struct Work {
    int64_t batches, pairs;
    int64_t close_pairs;  // whose IoU is so near the threshold that bounds would not rule them out
  } work = {};

  explicit ComparisonBatch(const Rule& rule) : rule_(rule) {
    for (int i = 0; i < kLanes; ++i) boxes_.set(i, RotatedBox64::empty());
  }

  bool is_empty() const { return size_ == 0; }
  bool is_full() const { return size_ == kLanes; }

  // The batch must not be full. `index` is any number by which the caller knows the box.
  void add(const RotatedBox64& box, int64_t index) {
    indices_[size_] = index;
    boxes_.set(size_++, box);
  }

  // Empties the batch, and calls found(index) for each of its boxes that suppresses `lower`.
  template <typename Found>
  void flush_suppressing(const RotatedBox64 lower, const Found& found) {
    flush([&](const Rule rule, int i) { return rule.compare(boxes_[i], lower); }, found);
  }

  // Empties the batch, and calls found(index) for each of its boxes that `higher` suppresses.
  template <typename Found>
  void flush_suppressed_by(const RotatedBox64 higher, const Found& found) {
    flush([&](const Rule rule, int i) { return rule.compare(higher, boxes_[i]); }, found);
  }

 private:
  template <typename Compare, typename Found>
  void flush(const Compare& compare, const Found& found) {
    if (is_empty()) return;
    const Rule rule = rule_;
    double values[kLanes];
    DP_VECTORISE
    for (int i = 0; i < kLanes; ++i) values[i] = compare(rule, i);
    static constexpr int64_t kBit[kLanes] = {1, 2, 4, 8, 16, 32, 64, 128};
    int64_t flags = 0;  // the low byte marks the pairs that suppress, and the next the close ones
    DP_VECTORISE
    for (int i = 0; i < kLanes; ++i) {
      flags |= (kBit[i] & -int64_t(rule.suppresses(values[i]))) |
               (kBit[i] << kLanes & -int64_t(values[i] > 0.3 * rule.min_iou()));
    }
    const unsigned used = (1u << size_) - 1;
    work.close_pairs += __builtin_popcount(flags >> kLanes & used);
    work.batches += 1, work.pairs += std::exchange(size_, 0);
    for (unsigned mask = flags & used; mask; mask &= mask - 1) found(indices_[__builtin_ctz(mask)]);
  }

  SoaBlock boxes_;  // only the first kLanes are used
  int64_t indices_[kLanes];
  const Rule rule_;
  int size_ = 0;
};

}  // namespace dp::boxes
