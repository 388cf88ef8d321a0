// A growing list of bounding circles, which a linear scan tests 16 at a time in float32.
#pragma once

#include <algorithm>
#include <vector>

#include "boxes/rotated_box.h"

namespace dp::boxes {

class CircleList {
 public:
  int64_t size() const { return size_; }
  void clear() { size_ = 0; }

  void add(const Circle<double>& circle) {
    const size_t r = size_ / kWidth;
    if (r == rows_.size()) rows_.emplace_back();
    const int lane = size_++ % kWidth;
    if (lane == 0) std::fill_n(rows_[r].radius, kWidth, NAN);
    const Circle<float> low = enclosing(circle);
    rows_[r].x[lane] = low.x, rows_[r].y[lane] = low.y, rows_[r].radius[lane] = low.radius;
  }

  // Calls test(j) for at least every circle j that intersects `circle`, in order, until one call
  // returns true.
  template <typename Test>
  void each_near(const Circle<double>& circle, const Test& test) const {
    const Circle<float> query = enclosing(circle);
    const int64_t rows = ceil_div(size_, kWidth);
    // Combining the lanes costs more than testing a row, so each lane collects 32 rows' results.
    for (int64_t first = 0; first < rows; first += 32) {
      uint32_t hits[kWidth] = {}, hit_rows = 0;
      uint32_t bit = 1;
      for (int64_t r = first; bit && r < rows; ++r, bit <<= 1) {
        const Row& row = rows_[r];
        DP_VECTORISE
        for (int i = 0; i < kWidth; ++i) {
          hits[i] |= bit & -uint32_t(query.intersects({row.x[i], row.y[i], row.radius[i]}));
        }
      }
      DP_VECTORISE
      for (int i = 0; i < kWidth; ++i) hit_rows |= hits[i];
      for (; hit_rows; hit_rows &= hit_rows - 1) {
        const int r = __builtin_ctz(hit_rows);
        uint32_t lanes = 0;
        DP_VECTORISE
        for (int i = 0; i < kWidth; ++i) lanes |= (hits[i] >> r & 1) << i;
        for (; lanes; lanes &= lanes - 1) {
          if (test((first + r) * kWidth + __builtin_ctz(lanes))) return;
        }
      }
    }
  }

 private:
  static constexpr int kWidth = 16;

  struct alignas(64) Row {
    float x[kWidth], y[kWidth], radius[kWidth];
  };

  // A float32 circle that contains this one. Clamping a far centre brings no two further apart.
  static Circle<float> enclosing(const Circle<double>& circle) {
    constexpr double kLimit = 1e37;
    const double x = clamp(circle.x, -kLimit, kLimit), y = clamp(circle.y, -kLimit, kLimit);
    const double radius = lesser(circle.radius + 0x1p-23 * (fabs(x) + fabs(y)), kLimit);
    return Circle<float>::around(x, y, radius);
  }

  std::vector<Row> rows_;
  int64_t size_ = 0;
};

}  // namespace dp::boxes
