// A bounding volume hierarchy (BVH) that finds the boxes whose IoU with a given box may exceed a
// threshold. Each node has up to eight children, whose bounds are tested together.
#pragma once

#include <vector>

#include "boxes/bvh_split.h"

namespace dp::boxes {

class Bvh {
 public:
  // Reorders the `count` boxes so that neighbours in space are neighbours in memory. There must be
  // at least one box and none may be empty, and `min_iou` must be below 1.
  Bvh(RankedBox* boxes, int64_t count, double min_iou)
      : boxes_(boxes), min_iou_(min_iou), leaf_of_(count) {
    nodes_.reserve(count / (2 * kLeafSize) + 1);
    std::vector<Subtree> unbuilt{{{0, count}, {kNone, 0}}};
    while (!unbuilt.empty()) {
      const Subtree subtree = unbuilt.back();
      unbuilt.pop_back();
      add_node(subtree, unbuilt);
    }
    stack_.resize(nodes_.size());
  }

  const RankedBox& operator[](int64_t i) const { return boxes_[i]; }

  // Leaves box i out of all later searches, and unlinks any subtree that this empties.
  void remove(int64_t i) {
    Leaf& leaf = leaves_[leaf_of_[i]];
    if (leaf.present &= ~(1u << (i - leaf.begin))) return;
    for (Slot slot = leaf.slot; slot.node != kNone; slot = nodes_[slot.node].slot) {
      if (nodes_[slot.node].present &= ~(1u << slot.index)) return;
    }
  }

  bool is_removed(int64_t i) const {
    const Leaf& leaf = leaves_[leaf_of_[i]];
    return !(leaf.present >> (i - leaf.begin) & 1);
  }

  // Speeds up the searches for box i and the other boxes of its leaf. It descends the hierarchy
  // once for all of them, and lists the leaves that they may match, unless those are many.
  void prepare(int64_t i) {
    if (leaf_of_[i] == prepared_leaf_ || is_removed(i)) return;
    prepared_leaf_ = leaf_of_[i], nearby_count_ = 0;
    each_matching_leaf(bounds_of(prepared_leaf_), [&](int64_t leaf) {
      const int n = nearby_count_++;
      if (n == kMaxNearby) return false;
      nearby_bounds_[n / kChildren].set(n % kChildren, bounds_of(leaf));
      nearby_leaves_[n] = leaf;
      return true;
    });
  }

  // Calls visit(j) for at least every other box j whose IoU with box i exceeds the threshold.
  template <typename Visit>
  void search(int64_t i, const Visit& visit) {
    const Bounds query = Bounds::of(boxes_[i].box);
    const auto search_leaf = [&](int64_t index) {
      const Leaf& leaf = leaves_[index];
      unsigned near = 0;
      for (unsigned left = leaf.present; left; left &= left - 1) {
        const int64_t j = leaf.begin + __builtin_ctz(left);
        const bool is_near = boxes_[i].box.circle.intersects(boxes_[j].box.circle) & (j != i);
        near |= left & -left & -unsigned(is_near);
      }
      for (; near; near &= near - 1) visit(leaf.begin + __builtin_ctz(near));
      return true;
    };
    if (leaf_of_[i] != prepared_leaf_ || nearby_count_ > kMaxNearby) {
      return each_matching_leaf(query, search_leaf);
    }
    uint64_t hits = 0;
    for (int n = 0; n < nearby_count_; n += kChildren) {
      hits |= uint64_t(nearby_bounds_[n / kChildren].may_match(query, min_iou_) & 0xff) << n;
    }
    for (hits &= (uint64_t(1) << nearby_count_) - 1; hits; hits &= hits - 1) {
      search_leaf(nearby_leaves_[__builtin_ctzll(hits)]);
    }
  }

 private:
  static constexpr int kChildren = BoundsBlock::kCount, kLeafSize = 32, kMaxNearby = 56;
  static constexpr int64_t kNone = -1;

  struct Range {
    int64_t begin, end;

    int64_t size() const { return end - begin; }
  };

  // Child `index` of a node. The root's slot has no node.
  struct Slot {
    int64_t node;
    int index;
  };

  struct Node {
    BoundsBlock bounds;
    int64_t children[kChildren];  // indices into leaves_ or nodes_, as `is_leaf` says
    unsigned is_leaf, present;    // a bit for each child; `present` if it has a box left
    Slot slot;
  };

  struct Leaf {
    int64_t begin;
    unsigned present;  // bit k is set if box begin + k is in the leaf and has not been removed
    Slot slot;
  };

  struct Subtree {
    Range range;
    Slot slot;
  };

  Bounds bounds_of(int64_t leaf) const {
    const Slot slot = leaves_[leaf].slot;
    return nodes_[slot.node].bounds[slot.index];
  }

  // Calls visit(leaf) for each leaf that may match `query`, until that returns false.
  template <typename Visit>
  void each_matching_leaf(const Bounds& query, const Visit& visit) {
    int64_t* top = stack_.data();
    for (*top++ = 0; top > stack_.data();) {
      const Node& node = nodes_[*--top];
      const unsigned hits = node.bounds.may_match(query, min_iou_) & node.present;
      for (unsigned left = hits & ~node.is_leaf; left; left &= left - 1) {
        *top++ = node.children[__builtin_ctz(left)];
      }
      for (unsigned left = hits & node.is_leaf; left; left &= left - 1) {
        if (!visit(node.children[__builtin_ctz(left)])) return;
      }
    }
  }

  BoxSample sample(Range range) const { return {boxes_ + range.begin, boxes_ + range.end}; }

  // Divides a range into at most kChildren parts, and returns how many.
  int divide(Range range, Range* parts) {
    int count = 1;
    parts[0] = range;
    const auto cut = [&](Range& part, RankedBox* at) {
      parts[count++] = {at - boxes_, part.end};
      part.end = at - boxes_;
    };
    RankedBox *begin = boxes_ + range.begin, *end = boxes_ + range.end;
    RankedBox* inliers = sample(range).partition_outliers(begin, end);
    if (inliers != begin && inliers != end) cut(parts[0], inliers);
    while (count < kChildren) {
      Range& part = *std::max_element(parts, parts + count,
                                      [](Range a, Range b) { return a.size() < b.size(); });
      if (part.size() <= kLeafSize) break;
      cut(part, sample(part).split(boxes_ + part.begin, boxes_ + part.end, min_iou_));
    }
    return count;
  }

  // Makes the root node of a subtree, and appends those of its children that are too large to be
  // leaves to `unbuilt`.
  void add_node(Subtree subtree, std::vector<Subtree>& unbuilt) {
    const int64_t index = nodes_.size();
    if (subtree.slot.node != kNone) nodes_[subtree.slot.node].children[subtree.slot.index] = index;
    Range parts[kChildren];
    const int count = divide(subtree.range, parts);
    Node& node = nodes_.emplace_back();
    node.slot = subtree.slot, node.is_leaf = 0, node.present = (1u << count) - 1;
    for (int k = 0; k < count; ++k) {
      const Range part = parts[k];
      node.bounds.set(k, Bounds::of(boxes_ + part.begin, boxes_ + part.end, sample(part).frame()));
      if (part.size() > kLeafSize) {
        unbuilt.push_back({part, {index, k}});
        continue;
      }
      node.is_leaf |= 1u << k, node.children[k] = leaves_.size();
      std::fill_n(&leaf_of_[part.begin], part.size(), leaves_.size());
      leaves_.push_back({part.begin, ~0u >> (32 - part.size()), {index, k}});
    }
  }

  RankedBox* const boxes_;
  const double min_iou_;
  std::vector<Node> nodes_;  // the first is the root
  std::vector<Leaf> leaves_;
  std::vector<int64_t> leaf_of_;  // each box's leaf
  std::vector<int64_t> stack_;    // the nodes that a descent has yet to visit

  // What `prepare` found. A count above kMaxNearby means that the list is incomplete.
  int64_t prepared_leaf_ = kNone, nearby_leaves_[kMaxNearby];
  BoundsBlock nearby_bounds_[kMaxNearby / kChildren];
  int nearby_count_ = 0;
};

}  // namespace dp::boxes
