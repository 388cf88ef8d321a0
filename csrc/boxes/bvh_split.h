// Chooses how to divide a range of boxes while a bounding volume hierarchy is built.
//
// The choices come from a few sampled boxes. They affect only the speed of a search, never its
// result.
#pragma once

#include <algorithm>

#include "boxes/bvh_bounds.h"

namespace dp::boxes {

class BoxSample {
 public:
  // Samples a range that is not empty.
  BoxSample(const RankedBox* begin, const RankedBox* end) {
    // Steps by the golden ratio do not fall in step with the rows of an anchor grid.
    constexpr double kPlaces[kSize] = {0.056, 0.146, 0.292, 0.382, 0.528, 0.674, 0.764, 0.910};
    double cos2 = 0, sin2 = 0;  // doubled angles, so that opposite headings add up
    for (int i = 0; i < kSize; ++i) {
      const RotatedBox64& box = boxes_[i] = begin[int64_t(kPlaces[i] * (end - begin))].box;
      const auto [c, s] = box.heading;
      cos2 += (box.half.x - box.half.y) * (c * c - s * s);
      sin2 += (box.half.x - box.half.y) * (2 * c * s);
      length_ += greater(box.half.x, box.half.y), width_ += lesser(box.half.x, box.half.y);
    }
    const double alignment = sqrt(cos2 * cos2 + sin2 * sin2);
    if (!(alignment > 0.7 * length_ && alignment > 1e-100 && alignment < 1e100)) return;
    const double x = cos2 > 0 ? alignment + cos2 : sin2, y = cos2 > 0 ? sin2 : alignment - cos2;
    const double scale = 1 / sqrt(x * x + y * y);
    frame_ = {x * scale, y * scale};
  }

  // The mean direction of the boxes if they are slender and roughly parallel, and otherwise +x.
  Heading<double> frame() const { return frame_; }

  // Moves to the front the boxes that are far larger than the sample's or far away from them, and
  // returns the end of those. Left among the others, each would inflate the bounds of a group.
  RankedBox* partition_outliers(RankedBox* begin, RankedBox* end) const {
    double extents[3][kSize];
    Vec3<double> low{0, 0, 0}, high{0, 0, 0};
    for (int i = 0; i < kSize; ++i) {
      const Vec3<double> offset = offset_in(frame_, boxes_[i], boxes_[0]);
      const Vec3<double> extent = extent_in(frame_, boxes_[i]);
      low = elementwise_min(low, offset), high = elementwise_max(high, offset);
      extents[0][i] = extent.x, extents[1][i] = extent.y, extents[2][i] = extent.z;
    }
    const Vec3<double> typical{median(extents[0]), median(extents[1]), median(extents[2])};
    const Vec3<double> largest = elementwise_max(typical * 4, (high - low) * 0.125);
    const Vec3<double> farthest = (high - low + typical) * 8;
    return std::partition(begin, end, [&](const RankedBox& item) {
      const Vec3<double> offset = offset_in(frame_, item.box, boxes_[0]);
      const Vec3<double> distance = elementwise_max(offset, -offset);
      const Vec3<double> excess = extent_in(frame_, item.box) - largest;
      return elementwise_max(excess, distance - farthest).largest() > 0;
    });
  }

  // Reorders a range of two or more boxes into two parts, neither of them empty, and returns the
  // start of the second.
  //
  // It splits at the mean of one feature. That is the one in which the boxes differ most, relative
  // to how much two boxes may differ in it and still have an IoU above `min_iou`.
  RankedBox* split(RankedBox* begin, RankedBox* end, double min_iou) const {
    Vec3<double> extent{0, 0, 0};
    double volume = 0;
    for (const RotatedBox64& box : boxes_) {
      extent = extent + extent_in(frame_, box), volume += box.volume();
    }
    const double per_angle = 0.5 * min_iou * (length_ - width_) / width_;
    const double weights[kFeatures] = {kSize / (4 * extent.x),
                                       kSize / (4 * extent.y),
                                       kSize / (4 * extent.z),
                                       per_angle,
                                       per_angle,
                                       kSize * min_iou / (2 * (1 - min_iou) * volume)};
    Feature best = kAlong;
    double best_score = 0, pivot = 0;
    DP_UNROLL
    for (int f = 0; f < kFeatures; ++f) {
      double low = HUGE_VAL, high = -HUGE_VAL, sum = 0;
      for (const RotatedBox64& box : boxes_) {
        const double value = feature(Feature(f), box);
        low = lesser(low, value), high = greater(high, value), sum += value;
      }
      const double score = (high - low) * weights[f];
      if (score > best_score) best = Feature(f), best_score = score, pivot = sum / kSize;
    }

    // Lomuto's partition without its branch, which would be mispredicted half the time.
    RankedBox* middle = begin;
    for (RankedBox* item = begin; item < end; ++item) {
      const bool is_below = feature(best, item->box) < pivot;
      std::swap(*item, *middle);
      middle += is_below;
    }
    return middle == begin || middle == end ? begin + (end - begin) / 2 : middle;
  }

 private:
  static constexpr int kSize = 8;

  // A box's position in the frame, the cosine and sine of twice its angle to it, and its volume.
  enum Feature { kAlong, kAcross, kUp, kCos2, kSin2, kVolume, kFeatures };

  double feature(Feature which, const RotatedBox64& box) const {
    if (which == kVolume) return box.volume();
    if (which <= kUp) {
      const Vec3<double> offset = offset_in(frame_, box, boxes_[0]);
      return which == kAlong ? offset.x : which == kAcross ? offset.y : offset.z;
    }
    const Vec3<double> axis = frame_.local(long_axis(box));
    return which == kCos2 ? axis.x * axis.x - axis.y * axis.y : 2 * axis.x * axis.y;
  }

  // The largest value that more than half of the values reach.
  static double median(const double (&values)[kSize]) {
    double result = 0;
    for (const double value : values) {
      int reaching = 0;
      for (const double other : values) reaching += other >= value;
      result = greater(result, 2 * reaching > kSize ? value : 0);
    }
    return result;
  }

  RotatedBox64 boxes_[kSize];
  double length_ = 0, width_ = 0;  // sums of the longer and of the shorter half sides
  Heading<double> frame_{1, 0};
};

}  // namespace dp::boxes
