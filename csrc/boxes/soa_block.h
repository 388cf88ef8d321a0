// A block of 64 boxes as a structure of arrays (SoA), so that CPU loops over them are vectorised.
#pragma once

#include "boxes/rotated_box.h"

namespace dp::boxes {

constexpr int kSoaSize = 64;
constexpr int kLanes = 8;  // the boxes of one vector, which are computed together

struct alignas(64) SoaBlock {
  double x[kSoaSize], y[kSoaSize], radius[kSoaSize], z[kSoaSize];
  double half_x[kSoaSize], half_y[kSoaSize], half_z[kSoaSize], c[kSoaSize], s[kSoaSize];

  RotatedBox<double> operator[](int64_t i) const {
    return {{x[i], y[i], radius[i]}, z[i], {half_x[i], half_y[i], half_z[i]}, {c[i], s[i]}};
  }

  void set(int64_t i, const RotatedBox<double>& box) {
    x[i] = box.circle.x, y[i] = box.circle.y, radius[i] = box.circle.radius, z[i] = box.z;
    half_x[i] = box.half.x, half_y[i] = box.half.y, half_z[i] = box.half.z;
    c[i] = box.heading.c, s[i] = box.heading.s;
  }

  void clear() {
    for (int i = 0; i < kSoaSize; ++i) set(i, RotatedBox<double>::empty());
  }

  // Loads the first 64 of `count` boxes, and fills any remaining places with empty boxes.
  template <typename T>
  void load(const T* boxes, int64_t count, bool in_3d) {
    if (count < kSoaSize) clear();
    for (int i = 0; i < lesser<int64_t>(count, kSoaSize); ++i) {
      set(i, RotatedBox<double>::load(boxes + 7 * i, in_3d));
    }
  }

  // Returns a mask whose bit i says whether the bounding circle of box i intersects `circle`.
  uint64_t near(Circle<double> circle) const {
    uint64_t set = 0;
    DP_VECTORISE
    for (int64_t i = 0; i < kSoaSize; ++i)
      set |= kBit.at[i] & -uint64_t(circle.intersects({x[i], y[i], radius[i]}));
    return set;
  }

  // Clears the first group of kLanes bits that has a bit set, and returns its first bit's index.
  static int take_group(uint64_t& set) {
    const int first = __builtin_ctzll(set) / kLanes * kLanes;
    set &= ~(((uint64_t(1) << kLanes) - 1) << first);
    return first;
  }

 private:
  struct Bits {
    uint64_t at[kSoaSize];
  };
  static constexpr Bits kBit = [] {
    Bits table{};
    for (int i = 0; i < kSoaSize; ++i) table.at[i] = uint64_t(1) << i;
    return table;
  }();
};

}  // namespace dp::boxes
