// Finds the boxes that hold each point, in float64, on the CPU and the GPU.
//
// The boxes are indexed in groups of 64. Along x and along y, a group's range is cut into bins, and
// each bin has a mask of the boxes that reach into it. A point is then tested only against the
// boxes that are in both of its masks.
#pragma once

#include "common/strided.h"

namespace dp::points {

constexpr int kGroup = 64, kBins = 256;

DP_HD int lowest_bit(uint64_t mask) {
#ifdef __CUDA_ARCH__
  return __ffsll(mask) - 1;
#else
  return __builtin_ctzll(mask);
#endif
}

struct AxisIndex {
  double low, scale;
  uint64_t masks[kBins];

  // It never falls as x grows, so a point's bin lies between those of its box's ends.
  static DP_HD int bin(double x, double low, double scale) {
    return int(clamp((x - low) * scale, 0., kBins - 1.));  // NaN gives 0
  }

  DP_HD uint64_t operator[](double x) const { return masks[bin(x, low, scale)]; }
};

struct Index {
  const Box<double>* boxes;  // [batch, count]
  AxisIndex* axes;           // [batch, groups, 2]
  int64_t count, groups;

  // Work item: builds one axis of one group. Each lane owns every `lanes`-th bin.
  DP_HD void operator()(int64_t i, int lane, int lanes) const {
    const int64_t first = i / 2 % groups * kGroup;
    const Box<double>* group = boxes + i / 2 / groups * count + first;
    const auto each_extent = [&](const auto& visit) {
      for (int j = 0; j < lesser<int64_t>(count - first, kGroup); ++j) {
        const Box<double>& box = group[j];
        const double c = fabs(i % 2 ? box.s : box.c), s = fabs(i % 2 ? box.c : box.s);
        const double center = i % 2 ? box.center.y : box.center.x;
        const double rounding = 1e-14 * (fabs(center) + box.half.x + box.half.y);
        const double reach = box.half.x * c + box.half.y * s + rounding;
        if (box.has_volume) visit(j, center - reach, center + reach);
      }
    };
    double low = HUGE_VAL, high = -HUGE_VAL;
    each_extent(
        [&](int, double from, double to) { low = lesser(low, from), high = greater(high, to); });
    // The first and the last bin stay empty, for the points beyond the range.
    const double scale = (kBins - 3) / (high - low);
    low -= 1.5 / scale;

    AxisIndex& axis = axes[i];
    if (lane == 0) axis.low = low, axis.scale = scale;
    for (int bin = lane; bin < kBins; bin += lanes) axis.masks[bin] = 0;
    each_extent([&](int j, double from, double to) {
      const int start = AxisIndex::bin(from, low, scale), last = AxisIndex::bin(to, low, scale);
      for (int bin = start + (lane - start % lanes + lanes) % lanes; bin <= last; bin += lanes) {
        axis.masks[bin] |= uint64_t(1) << j;
      }
    });
  }

  // Calls found(j) for each box j of the sample that holds the point, in order, until it is true.
  template <typename T, typename Found>
  DP_HD void search(int64_t sample, const T* stored, const Found& found) const {
    const Vec3<double> point{stored[0], stored[1], stored[2]};
    const AxisIndex* axis = axes + 2 * sample * groups;
    for (int64_t first = 0; first < count; first += kGroup, axis += 2) {
      for (uint64_t near = axis[0][point.x] & axis[1][point.y]; near; near &= near - 1) {
        const int64_t j = first + lowest_bit(near);
        const Box<double>& box = boxes[sample * count + j];
        const Vec3<double> at = box.local_point(point);
        const bool is_inside =
            (fabs(at.x) <= box.half.x) & (fabs(at.y) <= box.half.y) & (fabs(at.z) <= box.half.z);
        if (is_inside && found(j)) return;
      }
    }
  }
};

// Work item: a run of one sample's points. The result is either `flags`, which starts as zeros, or
// `lowest`.
template <typename T>
struct Locate {
  static constexpr int kRun = 256;
  Index index;
  const T* points;
  int64_t per_sample;
  bool* flags;
  int64_t* lowest;

  DP_HD int64_t runs() const { return ceil_div(per_sample, kRun); }

  DP_HD void operator()(int64_t run, int lane, int lanes) const {
    const int64_t sample = run / runs(), first = sample * per_sample + run % runs() * kRun;
    const int64_t end = lesser(first + kRun, (sample + 1) * per_sample);
    for (int64_t i = first + lane; i < end; i += lanes) {
      if (flags) {
        index.search(sample, points + 3 * i,
                     [&](int64_t j) { return !(flags[i * index.count + j] = true); });
      } else {
        int64_t result = -1;
        index.search(sample, points + 3 * i, [&](int64_t j) { return result = j, true; });
        lowest[i] = result;
      }
    }
  }
};

// Returns bool [..., P, N] if `all`, and otherwise each point's lowest box [..., P].
template <typename Backend>
Tensor locate_points(Tensor points, Tensor boxes, bool all) {
  STD_TORCH_CHECK(points.dim() >= 2 && boxes.dim() >= 2, "expected [..., P, 3] and [..., N, 7]");
  Sizes sizes = sizes_of(points), box_sizes = sizes;
  const int64_t P = sizes.end()[-2], N = boxes.size(boxes.dim() - 2);
  sizes.back() = 3, box_sizes.end()[-2] = N, box_sizes.back() = 7;
  expect(points, "points", sizes, points.scalar_type(), points);
  expect(boxes, "boxes", box_sizes, boxes.scalar_type(), points);
  sizes.pop_back();
  if (all) sizes.push_back(N);
  const Backend backend(points);
  Tensor result =
      all ? backend.zeros(points, sizes, ScalarType::Bool) : empty(points, sizes, ScalarType::Long);
  if (!result.numel()) return result;

  const int64_t batch = points.numel() / 3 / P, groups = ceil_div(N, kGroup);
  Tensor unpacked = boxes;
  dispatch_real(
      boxes, [&](auto real) { unpacked = unpack<Box<double>, decltype(real)>(backend, boxes, 7); });
  const Tensor axes = empty(points, {2 * batch * groups, sizeof(AxisIndex)}, ScalarType::Byte);
  const Index index{in<Box<double>>(unpacked), out<AxisIndex>(axes), N, groups};
  backend.each_row(2 * batch * groups, 16, index);
  dispatch_real(points, [&](auto real) {
    using T = decltype(real);
    const Locate<T> item{index, in<T>(points), P, all ? out<bool>(result) : nullptr,
                         all ? nullptr : out<int64_t>(result)};
    backend.each_row(batch * item.runs(), 1 + 32 / (1 + groups), item);
  });
  return result;
}

}  // namespace dp::points
