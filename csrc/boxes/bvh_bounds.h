// Bounds on a group of boxes, from which follows an upper bound on any box's IoU with them.
//
// An axis-aligned bounding box would not be enough. Long thin boxes at an angle need an oriented
// one. Boxes that cross each other, or lie inside far larger ones, do intersect, and only their
// angles or their volumes show that their IoU is small.
#pragma once

#include "boxes/rotated_box.h"

namespace dp::boxes {

// A box, with its position in the order of descending scores.
struct RankedBox {
  RotatedBox64 box;
  int64_t rank;
};

// The direction of the longer side of the footprint.
inline Heading<double> long_axis(const RotatedBox64& box) {
  const bool along_x = box.half.x >= box.half.y;
  return {along_x ? box.heading.c : -box.heading.s, along_x ? box.heading.s : box.heading.c};
}

// The centre of `box` in the axes of `frame`, measured from the centre of `origin`.
inline Vec3<double> offset_in(Heading<double> frame, const RotatedBox64& box,
                              const RotatedBox64& origin) {
  return Vec3<double>{box.circle.x - origin.circle.x, box.circle.y - origin.circle.y,
                      box.z - origin.z}
      .rotated(frame.c, -frame.s);
}

// How far `box` extends from its centre along each axis of `frame`.
inline Vec3<double> extent_in(Heading<double> frame, const RotatedBox64& box) {
  const double c = fabs(frame.c * box.heading.c + frame.s * box.heading.s);
  const double s = fabs(frame.c * box.heading.s - frame.s * box.heading.c);
  return {box.half.x * c + box.half.y * s, box.half.x * s + box.half.y * c, box.half.z};
}

inline Vec3<double> elementwise_min(Vec3<double> a, Vec3<double> b) {
  return {lesser(a.x, b.x), lesser(a.y, b.y), lesser(a.z, b.z)};
}

inline Vec3<double> elementwise_max(Vec3<double> a, Vec3<double> b) {
  return {greater(a.x, b.x), greater(a.y, b.y), greater(a.z, b.z)};
}

// What is known of every box of a group.
//
// Each bound is loosened by far more than the rounding errors of this file and of `iou`, so two
// groups are never ruled out if `iou` would find a match between them.
struct Bounds {
  static constexpr double kPadding = 1e-14;  // about 90 rounding errors

  Vec3<double> center, half;  // of an oriented bounding box
  Heading<double> axis;       // its heading
  Heading<double> spread;     // the largest angle between `axis` and a box's long axis
  double min_volume, max_volume;
  double max_width;  // a box's width is the shorter side of its footprint
  bool is_valid;     // false if a box is so extreme that the arithmetic could overflow

  static Bounds of(const RotatedBox64& box) {
    const double padding = kPadding * box.circle.radius;
    const Vec3<double> half{greater(box.half.x, box.half.y) + padding,
                            lesser(box.half.x, box.half.y) + padding, box.half.z * (1 + kPadding)};
    return {{box.circle.x, box.circle.y, box.z},
            half,
            long_axis(box),
            {1, 0},
            box.volume(),
            box.volume(),
            2 * half.y,
            is_in_range(box)};
  }

  // The bounds of a range that is not empty, with the bounding box's heading along `axis`.
  static Bounds of(const RankedBox* begin, const RankedBox* end, Heading<double> axis) {
    const RotatedBox64& origin = begin->box;
    Vec3<double> low{0, 0, 0}, high{0, 0, 0};
    double min_volume = HUGE_VAL, max_volume = 0, half_width = 0, sine = 0;
    bool is_valid = true;
    for (const RankedBox* item = begin; item < end; ++item) {
      const RotatedBox64& box = item->box;
      const Vec3<double> offset = offset_in(axis, box, origin), extent = extent_in(axis, box);
      const Heading<double> own = long_axis(box);
      low = elementwise_min(low, offset - extent), high = elementwise_max(high, offset + extent);
      min_volume = lesser(min_volume, box.volume()), max_volume = greater(max_volume, box.volume());
      half_width = greater(half_width, lesser(box.half.x, box.half.y));
      sine = greater(sine, fabs(axis.c * own.s - axis.s * own.c));
      is_valid &= is_in_range(box);
    }
    const Vec3<double> half = (high - low) * 0.5;
    const Vec3<double> center = Vec3<double>{origin.circle.x, origin.circle.y, origin.z} +
                                ((high + low) * 0.5).rotated(axis.c, axis.s);
    const double level = half.x + half.y + fabs(center.x) + fabs(center.y);
    const Vec3<double> padding = Vec3<double>{level, level, half.z + fabs(center.z)} * kPadding;
    sine = lesser(sine + kPadding, 1.);
    return {center,
            half + padding,
            axis,
            {sqrt((1 - sine) * (1 + sine)), sine},
            min_volume,
            max_volume,
            2 * half_width + padding.y,
            is_valid};
  }

  // False only if no box of this group has an IoU above `min_iou` with a box of the other. Both
  // must be valid. There are no branches, so that a loop over it is vectorised.
  bool may_match(const Bounds& o, double min_iou) const {
    const Vec3<double> offset = o.center - center;
    const double c = fabs(axis.c * o.axis.c + axis.s * o.axis.s);
    const double s = fabs(axis.c * o.axis.s - axis.s * o.axis.c);
    const double area = lesser(area_within(o, offset, c, s), o.area_within(*this, offset, c, s));
    const double height = overlap(offset.z, half.z, o.half.z);
    const double most = lesser(area * height, lesser(max_volume, o.max_volume));

    // For an intersection I of volumes V and W, an IoU above t means that I > (V + W) t / (1 + t).
    const double fraction = min_iou / (1 + min_iou) * (1 - 1e-9);
    const double error = kPadding * (half.x + half.y) * (o.half.x + o.half.y) * height;
    const double needed = greater(fraction * (min_volume + o.min_volume) - error, 0.);

    // Two strips that cross share the product of their widths over the sine of their angle. That
    // angle is at least the one between the groups' axes, minus both spreads.
    const Vec3<double> both = Vec3<double>{spread.c, spread.s, 0}.rotated(o.spread.c, o.spread.s);
    const double least_sine = s * both.x - c * both.y - kPadding;
    return (most > needed) & (max_width * o.max_width * height >= needed * least_sine);
  }

 private:
  static bool is_in_range(const RotatedBox64& box) {
    const double size = box.half.x + box.half.y + box.half.z;
    return (fabs(box.circle.x) + fabs(box.circle.y) + fabs(box.z) + size < 1e92) &
           (lesser(box.half.x, lesser(box.half.y, box.half.z)) > 1e-92);
  }

  // The length that two intervals share, from the offset of their centres and their half lengths.
  static double overlap(double offset, double a, double b) {
    return clamp(a + b - fabs(offset), 0., 2 * lesser(a, b));
  }

  // The area of a rectangle along this group's axes that holds the intersection of the two
  // footprints. The angle between them has the cosine c and the sine s.
  double area_within(const Bounds& o, Vec3<double> offset, double c, double s) const {
    const Vec3<double> local = offset.rotated(axis.c, -axis.s);
    return overlap(local.x, half.x, o.half.x * c + o.half.y * s) *
           overlap(local.y, half.y, o.half.x * s + o.half.y * c);
  }
};

// The bounds of kCount groups, as a structure of arrays that one vector loop tests.
class BoundsBlock {
 public:
  static constexpr int kCount = 8;

  Bounds operator[](int k) const {
    return {{x_[k], y_[k], z_[k]}, {half_x_[k], half_y_[k], half_z_[k]},
            {c_[k], s_[k]},        {spread_c_[k], spread_s_[k]},
            min_volume_[k],        max_volume_[k],
            max_width_[k],         !(invalid_ >> k & 1)};
  }

  void set(int k, const Bounds& b) {
    x_[k] = b.center.x, y_[k] = b.center.y, z_[k] = b.center.z;
    half_x_[k] = b.half.x, half_y_[k] = b.half.y, half_z_[k] = b.half.z;
    c_[k] = b.axis.c, s_[k] = b.axis.s, spread_c_[k] = b.spread.c, spread_s_[k] = b.spread.s;
    min_volume_[k] = b.min_volume, max_volume_[k] = b.max_volume, max_width_[k] = b.max_width;
    invalid_ = (invalid_ & ~(1u << k)) | unsigned(!b.is_valid) << k;
  }

  // Returns a mask whose bit k is clear only if group k has no match with `query`. The bits of
  // groups that were never set mean nothing.
  unsigned may_match(const Bounds& query, double min_iou) const {
    if (!query.is_valid) return ~0u;
    static constexpr int64_t kBit[kCount] = {1, 2, 4, 8, 16, 32, 64, 128};
    int64_t mask = 0;
    DP_VECTORISE
    for (int k = 0; k < kCount; ++k)
      mask |= kBit[k] & -int64_t(query.may_match((*this)[k], min_iou));
    return unsigned(mask) | invalid_;
  }

 private:
  using Field = double[kCount];
  alignas(64) Field x_ = {};
  Field y_ = {}, z_ = {}, half_x_ = {}, half_y_ = {}, half_z_ = {}, c_ = {}, s_ = {};
  Field spread_c_ = {}, spread_s_ = {}, min_volume_ = {}, max_volume_ = {}, max_width_ = {};
  unsigned invalid_ = 0;
};

}  // namespace dp::boxes
