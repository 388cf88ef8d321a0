// A uniform grid over the boxes' centres, which finds the boxes whose bounding circles intersect.
//
// It offers the searches of `Bvh` in constant time and is far quicker to build, but it suits only
// boxes of similar sizes that are spread evenly over a plane.
#pragma once

#include <numeric>
#include <vector>

#include "boxes/bvh_bounds.h"

namespace dp::boxes {

class UniformGrid {
 public:
  // Sorts the boxes, none of which may be empty, into cells. Returns false, and leaves the grid
  // unusable, if its cells would be crowded. The boxes themselves are not moved.
  bool build(const RankedBox* boxes, int64_t count) {
    boxes_ = boxes;
    if (count > INT32_MAX || !choose_cells(count)) return false;
    // Counting two places ahead leaves each cell's start in place once the boxes are filled in.
    starts_.assign(columns_ * rows_ + 2, 0);
    int64_t cellmates = 0;
    for (int64_t i = 0; i < count; ++i) {
      cellmates += starts_[cell_of(boxes[i].box.circle) + 2]++;
      if (cellmates > kMaxCellmates * count) return false;
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    entries_.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      const Circle<double>& circle = boxes[i].box.circle;
      entries_[starts_[cell_of(circle) + 1]++] = {circle, i};
    }
    lookahead_ = lesser<int64_t>(count / (rows_ - 2), 4096) + 32;
    return true;
  }

  // The boxes are numbered cell by cell.
  const RankedBox& operator[](int64_t i) const { return boxes_[entries_[i].index]; }

  // Leaves box i out of all later searches.
  void remove(int64_t i) { entries_[i].circle.radius = NAN; }
  bool is_removed(int64_t i) const { return isnan(entries_[i].circle.radius); }

  // Starts to fetch a box of the next row of cells, which the coming searches will need.
  void prepare(int64_t i) const {
    const RankedBox& ahead = (*this)[lesser<int64_t>(i + lookahead_, entries_.size() - 1)];
    __builtin_prefetch(&ahead.box), __builtin_prefetch(&ahead.rank);
  }

  // Calls visit(j) for every other box j whose bounding circle intersects that of box i.
  template <typename Visit>
  void search(int64_t i, const Visit& visit) const {
    const Circle<double> circle = entries_[i].circle;
    const int64_t own = cell_of(circle);
    for (const int64_t cell : {own - columns_, own, own + columns_}) {
      for (int64_t j = starts_[cell - 1]; j < starts_[cell + 2]; ++j) {
        if (circle.intersects(entries_[j].circle) & (j != i)) visit(j);
      }
    }
  }

 private:
  static constexpr int64_t kMaxCellmates = 16;  // pairs of boxes that share a cell, for each box

  struct Entry {
    Circle<double> circle;
    int64_t index;  // into boxes_
  };

  // A cell is at least as wide as the largest circle, so only boxes in adjacent cells intersect. It
  // is wider if there would otherwise be more cells than a few for each box. Returns false if the
  // scene is so large that the arithmetic could overflow.
  bool choose_cells(int64_t count) {
    Vec3<double> low{HUGE_VAL, HUGE_VAL, HUGE_VAL}, high = -low;  // of x, y and the radius
    for (int64_t i = 0; i < count; ++i) {
      const auto [x, y, radius] = boxes_[i].box.circle;
      low = elementwise_min(low, {x, y, radius}), high = elementwise_max(high, {x, y, radius});
    }
    const double width = high.x - low.x, height = high.y - low.y;
    if (!(width + height + high.z < 1e100)) return false;
    const double side = std::max(
        {2.0001 * high.z, sqrt(width * height / (2 * count)), (width + height) / (2 * count)});
    left_ = low.x, bottom_ = low.y, inv_side_ = 1 / side;
    // A border of empty cells gives every box's cell eight neighbours.
    columns_ = int64_t(width * inv_side_) + 3, rows_ = int64_t(height * inv_side_) + 3;
    return true;
  }

  int64_t cell_of(const Circle<double>& circle) const {
    const int64_t column = (circle.x - left_) * inv_side_, row = (circle.y - bottom_) * inv_side_;
    return (row + 1) * columns_ + column + 1;
  }

  const RankedBox* boxes_ = nullptr;
  double left_ = 0, bottom_ = 0, inv_side_ = 0;
  int64_t columns_ = 0, rows_ = 0, lookahead_ = 0;
  std::vector<int32_t> starts_;  // each cell's first entry, in row-major order
  std::vector<Entry> entries_;
};

}  // namespace dp::boxes
