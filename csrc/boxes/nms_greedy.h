// Greedy NMS on one CPU thread, among boxes that share a sample and a label.
//
// There are three methods, and all give the same result:
// - A linear scan compares each box with all those kept so far. It is fastest while they are few.
// - A search in a uniform grid is fastest for many boxes that are alike and evenly spread.
// - A search in a bounding volume hierarchy suits any boxes. It takes over from a scan that would
//   take too long.
#pragma once

#include <utility>
#include <vector>

#include "boxes/bvh.h"
#include "boxes/circle_list.h"
#include "boxes/nms_batch.h"
#include "boxes/uniform_grid.h"

namespace dp::boxes {

// One object can run many times, and reuses its memory.
template <typename Rule>
class GreedyNms {
 public:
  explicit GreedyNms(const Rule& rule) : min_iou_(rule.min_iou()), batch_(rule) {}

  // Sets is_kept[rank] for the boxes that are kept, or at least for the first `max_keep` of them.
  // The boxes must be in the order of their ranks, and are overwritten.
  void run(RankedBox* boxes, int64_t count, int64_t max_keep, uint8_t* is_kept) {
    // An empty box neither suppresses nor is suppressed, and no IoU exceeds 1.
    const auto keep_if_inert = [&](const RankedBox& item) {
      const bool is_inert = item.box.is_empty() || min_iou_ >= 1;
      if (is_inert) is_kept[item.rank] = true;
      return is_inert;
    };
    count = std::remove_if(boxes, boxes + count, keep_if_inert) - boxes;
    if (lesser(count, max_keep) >= kMinGridBoxes && grid_.build(boxes, count)) {
      return search(grid_, count, is_kept);
    }
    const int64_t scanned = scan(boxes, count, max_keep, is_kept);
    if (scanned == count) return;
    // The boxes that the scan kept take part again, since they may suppress later ones.
    const int64_t listed = circles_.size(), remaining = listed + count - scanned;
    if (listed < scanned) std::copy(boxes + scanned, boxes + count, boxes + listed);
    Bvh bvh(boxes, remaining, min_iou_);
    search(bvh, remaining, is_kept);
  }

 private:
  // Costs in nanoseconds on an AMD EPYC (Zen 5). Only their ratios matter.
  static constexpr double kCircleCost = 0.08, kBatchCost = 80, kSearchCostPerBox = 180;
  static constexpr int64_t kCheckInterval = 32;  // boxes between estimates of the scan's cost
  static constexpr int64_t kMinGridBoxes = 700;  // for fewer, a scan is as quick

  // Decides the boxes in order, until a hierarchy would be quicker, and returns how many need no
  // search. It moves the kept boxes to the front, and lists them in circles_.
  int64_t scan(RankedBox* boxes, int64_t count, int64_t max_keep, uint8_t* is_kept) {
    circles_.clear(), batch_.work = {};
    for (int64_t i = 0; i < count && circles_.size() < max_keep; ++i) {
      const bool is_check = i % kCheckInterval == 0 && i > 0;
      if (is_check && !is_scan_quicker(i, count - i, max_keep - circles_.size())) return i;
      if (is_suppressed(boxes[i].box, boxes)) continue;
      is_kept[boxes[i].rank] = true;
      boxes[circles_.size()] = boxes[i];
      circles_.add(boxes[i].box.circle);
    }
    return count;
  }

  // Whether scanning on beats a search, when `done` boxes are decided, `left` are not, and at most
  // `wanted` more are to be kept. It also starts a new count of the work done.
  bool is_scan_quicker(int64_t done, int64_t left, int64_t wanted) {
    const double listed = circles_.size(), keep_rate = listed / done;
    const double steps = lesser<double>(left, wanted / keep_rate);
    // The circle tests grow with the list. But the first boxes are mostly kept even if they come
    // from a few tight clusters, so for a short list the keep rate predicts nothing.
    const double mean_listed = listed + keep_rate * steps / 2;
    const double circles = listed >= 512 ? mean_listed : listed;
    // More than one batch per box shows that the circles rule out little, so those grow as well.
    const auto work = std::exchange(batch_.work, {});
    double batches = double(work.batches) / kCheckInterval;
    if (batches > 1) batches = 1 + (batches - 1) * mean_listed / listed;
    // A search must compare the close pairs too, and meets each up to three times.
    const double close_batches = batches * work.close_pairs / greater<int64_t>(work.pairs, 1);
    return steps * (kCircleCost * circles + kBatchCost * batches) <=
           (left + listed) * (kSearchCostPerBox + 3 * kBatchCost * close_batches);
  }

  bool is_suppressed(const RotatedBox64& box, const RankedBox* kept) {
    bool found = false;
    const auto flush = [&] { batch_.flush_suppressing(box, [&](int64_t) { found = true; }); };
    circles_.each_near(box.circle, [&](int64_t j) {
      batch_.add(kept[j].box, j);
      if (batch_.is_full()) flush();
      return found;
    });
    flush();
    return found;
  }

  // Decides the boxes of a `Bvh` or a `UniformGrid` in its own spatial order, which uses the cache
  // far better than the order of their ranks.
  //
  // A box is removed from the index once it is decided, and a kept box removes all that it
  // suppresses. So if no remaining box of a higher rank would suppress a box, greedy NMS keeps it.
  // Otherwise it waits on a stack until the highest-ranked such box has been decided.
  template <typename Index>
  void search(Index& boxes, int64_t count, uint8_t* is_kept) {
    std::vector<int64_t> waiting, candidates;
    for (int64_t start = 0; start < count; ++start) {
      boxes.prepare(start);
      for (waiting.push_back(start); !waiting.empty();) {
        const int64_t i = waiting.back();
        if (boxes.is_removed(i)) {
          waiting.pop_back();
          continue;
        }
        candidates.clear();
        boxes.search(i, [&](int64_t j) { candidates.push_back(j); });
        if (candidates.size() <= kLanes / 2) discard_by_bounds(boxes, i, candidates);
        if (const int64_t best = best_suppressor(boxes, i, candidates); best != i) {
          waiting.push_back(best);
        } else {
          is_kept[boxes[i].rank] = true;
          boxes.remove(i);
          remove_suppressed(boxes, i, candidates);
        }
      }
    }
  }

  // Discards the candidates whose bounds show that they cannot match box i. For a few of them this
  // is quicker than a batch, which takes as long for one pair as for kLanes.
  template <typename Index>
  void discard_by_bounds(const Index& boxes, int64_t i, std::vector<int64_t>& candidates) const {
    if (candidates.empty()) return;
    const Bounds own = Bounds::of(boxes[i].box);
    size_t count = 0;
    for (const int64_t j : candidates) {
      const Bounds other = Bounds::of(boxes[j].box);
      candidates[count] = j;
      count += own.may_match(other, min_iou_) | !own.is_valid | !other.is_valid;
    }
    candidates.resize(count);
  }

  // Returns the highest-ranked candidate that would suppress box i, or i if there is none.
  template <typename Index>
  int64_t best_suppressor(const Index& boxes, int64_t i, const std::vector<int64_t>& candidates) {
    int64_t best = i;
    const auto found = [&](int64_t j) { best = boxes[j].rank < boxes[best].rank ? j : best; };
    for (const int64_t j : candidates) {
      if (boxes[j].rank < boxes[best].rank) batch_.add(boxes[j].box, j);
      if (batch_.is_full()) batch_.flush_suppressing(boxes[i].box, found);
    }
    batch_.flush_suppressing(boxes[i].box, found);
    return best;
  }

  // Removes the candidates that the kept box i suppresses.
  template <typename Index>
  void remove_suppressed(Index& boxes, int64_t i, const std::vector<int64_t>& candidates) {
    const auto found = [&](int64_t j) { boxes.remove(j); };
    for (const int64_t j : candidates) {
      if (boxes[j].rank > boxes[i].rank) batch_.add(boxes[j].box, j);
      if (batch_.is_full()) batch_.flush_suppressed_by(boxes[i].box, found);
    }
    batch_.flush_suppressed_by(boxes[i].box, found);
  }

  const double min_iou_;
  ComparisonBatch<Rule> batch_;
  UniformGrid grid_;
  CircleList circles_;  // of the boxes that the scan has kept
};

}  // namespace dp::boxes
