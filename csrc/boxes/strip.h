// The CPU's layout: 64 boxes field by field, so that loops over them become vector instructions.
#pragma once

#include "boxes/solid.h"

namespace dp::boxes {

constexpr int kStrip = 64;
constexpr int kLanes = 8;  // boxes that are computed together if any of them is needed

struct alignas(64) Strip {
  double x[kStrip], y[kStrip], radius[kStrip], z[kStrip];
  double half_x[kStrip], half_y[kStrip], half_z[kStrip], c[kStrip], s[kStrip];

  Solid<double> operator[](int64_t i) const {
    return {{x[i], y[i], radius[i]}, z[i], {half_x[i], half_y[i], half_z[i]}, {c[i], s[i]}};
  }

  void set(int64_t i, const Solid<double>& box) {
    x[i] = box.disc.x, y[i] = box.disc.y, radius[i] = box.disc.radius, z[i] = box.z;
    half_x[i] = box.half.x, half_y[i] = box.half.y, half_z[i] = box.half.z;
    c[i] = box.heading.c, s[i] = box.heading.s;
  }

  void clear() {
    for (int i = 0; i < kStrip; ++i) set(i, Solid<double>::empty());
  }

  // Takes up to 64 of `count` boxes. The other places are empty.
  template <typename T>
  void load(const T* boxes, int64_t count, bool in_3d) {
    if (count < kStrip) clear();
    for (int i = 0; i < lesser<int64_t>(count, kStrip); ++i) {
      set(i, Solid<double>::load(boxes + 7 * i, in_3d));
    }
  }

  // Bit i says whether box i may meet `disc`.
  uint64_t near(Disc<double> disc) const {
    uint64_t set = 0;
    DP_VECTORISE
    for (int64_t i = 0; i < kStrip; ++i)
      set |= kBit.at[i] & -uint64_t(disc.meets({x[i], y[i], radius[i]}));
    return set;
  }

  // Clears the first group of kLanes that has a bit set, and returns where it starts.
  static int take_group(uint64_t& set) {
    const int first = __builtin_ctzll(set) / kLanes * kLanes;
    set &= ~(((uint64_t(1) << kLanes) - 1) << first);
    return first;
  }

 private:
  struct Bits {
    uint64_t at[kStrip];
  };
  static constexpr Bits kBit = [] {
    Bits table{};
    for (int i = 0; i < kStrip; ++i) table.at[i] = uint64_t(1) << i;
    return table;
  }();
};

}  // namespace dp::boxes
