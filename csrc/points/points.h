// Finds the boxes that hold each point, in float64, on the CPU and the GPU.
//
// The boxes are indexed in groups of 64. Along x and along y, a group's range is cut into bins, and
// each bin has a mask of the boxes that reach into it. A point is then tested only against the
// boxes that are in both of its masks.
#pragma once

#include "common/strided.h"
#include "points/solids.h"

namespace dp::points {

constexpr int kGroup = 64;

// The number of bins along each axis of a group. A sample with few points and boxes has few, so
// that its index is never many times as large as the sample itself.
inline int bins_for(int64_t points, int64_t boxes) {
  return lesser<int64_t>(4 + points / 4 + 4 * boxes, 256);
}

// The bin of a coordinate. It never falls as the coordinate grows, so a point's bin lies between
// those of its box's ends.
struct Bins {
  double low, scale;

  DP_HD int operator()(double x, double last) const {
    return int(clamp((x - low) * scale, 0., last));  // NaN gives 0
  }
};

template <typename Solid>
struct Index {
  const Solid* boxes;  // [batch, count]
  Bins* axes;          // [batch, groups, 2]
  uint64_t* masks;     // [batch, groups, 2, bin_count]
  int64_t count, groups;
  int bin_count;

  // Work item: builds one axis of one group. Each lane owns every `lanes`-th bin.
  DP_HD void operator()(int64_t i, int lane, int lanes) const {
    const int64_t first = i / 2 % groups * kGroup;
    const Solid* group = boxes + i / 2 / groups * count + first;
    const auto each_extent = [&](const auto& visit) {
      for (int j = 0; j < lesser<int64_t>(count - first, kGroup); ++j) {
        const Solid& box = group[j];
        const double center = i % 2 ? box.center.y : box.center.x;
        const double reach = box.reach(i % 2) + 1e-14 * fabs(center);
        if (box.has_volume) visit(j, center - reach, center + reach);
      }
    };
    double low = HUGE_VAL, high = -HUGE_VAL;
    each_extent(
        [&](int, double from, double to) { low = lesser(low, from), high = greater(high, to); });
    // The first and the last bin stay empty, for the points beyond the range.
    const double scale = (bin_count - 3) / (high - low);
    const Bins bins{low - 1.5 / scale, scale};

    uint64_t* const own_masks = masks + i * bin_count;
    if (lane == 0) axes[i] = bins;
    for (int bin = lane; bin < bin_count; bin += lanes) own_masks[bin] = 0;
    each_extent([&](int j, double from, double to) {
      const int start = bins(from, bin_count - 1), last = bins(to, bin_count - 1);
      for (int bin = start + (lane - start % lanes + lanes) % lanes; bin <= last; bin += lanes) {
        own_masks[bin] |= uint64_t(1) << j;
      }
    });
  }
};

// Work item: up to kCount <= 64 consecutive points of one sample. The result is either `flags`,
// which starts as zeros, or `lowest`.
template <typename Solid, typename T, int kCount>
struct Locate {
  Index<Solid> index;
  const T* points;
  int64_t per_sample, items_per_sample;
  bool* flags;
  int64_t* lowest;

  DP_HD void operator()(int64_t item) const {
    const int64_t sample = item / items_per_sample, start = item % items_per_sample * kCount;
    const int64_t first = sample * per_sample + start, boxes = index.count;
    const int count = lesser<int64_t>(per_sample - start, kCount);
    const T* const own = points + 3 * first;
    double x[kCount], y[kCount];
    DP_VECTORISE
    for (int64_t i = 0; i < count; ++i) x[i] = own[3 * i], y[i] = own[3 * i + 1];
    for (int i = 0; lowest && i < count; ++i) lowest[first + i] = -1;

    const double last = index.bin_count - 1;
    int64_t axis = 2 * sample * index.groups;
    for (int64_t base = 0; base < boxes; base += kGroup, axis += 2) {
      int column[kCount], row[kCount];
      const Bins across = index.axes[axis], down = index.axes[axis + 1];
      const uint64_t* const column_masks = index.masks + axis * index.bin_count;
      const uint64_t* const row_masks = column_masks + index.bin_count;
      DP_VECTORISE
      for (int i = 0; i < count; ++i) column[i] = across(x[i], last), row[i] = down(y[i], last);
      const auto near = [&](int i) { return column_masks[column[i]] & row_masks[row[i]]; };
      uint64_t candidates = 0;
      for (int i = count; i-- > 0;) candidates = 2 * candidates + (near(i) != 0);
      for (; candidates; candidates &= candidates - 1) {
        const int i = lowest_bit(candidates);
        test(first + i, index.boxes + sample * boxes, base, near(i));
      }
    }
  }

 private:
  // Tests point i against box base + j, for each bit j of `near`.
  DP_HD void test(int64_t i, const Solid* boxes, int64_t base, uint64_t near) const {
    const Vec3<double> point{points[3 * i], points[3 * i + 1], points[3 * i + 2]};
    do {
      const int64_t j = base + lowest_bit(near);
      const Vec3<double> at = boxes[j].local_point(point), half = boxes[j].half;
      const bool is_inside =
          (fabs(at.x) <= half.x) & (fabs(at.y) <= half.y) & (fabs(at.z) <= half.z);
      if (flags) {
        flags[i * index.count + j] = is_inside;
      } else {  // As an unsigned number, -1 is above every index.
        lowest[i] = lesser<uint64_t>(lowest[i], j | (int64_t(is_inside) - 1));
      }
    } while ((near &= near - 1) && (flags || lowest[i] < 0));
  }
};

// Returns bool [..., P, N] if `all`, and otherwise each point's lowest box [..., P].
template <typename Backend, typename Solid>
Tensor locate_in(const Tensor& points, const Tensor& boxes, bool all) {
  Sizes sizes = sizes_of(points), box_sizes = sizes;
  const int64_t P = sizes.end()[-2], N = boxes.size(boxes.dim() - 2);
  sizes.back() = 3, box_sizes.end()[-2] = N, box_sizes.back() = Solid::kWidth;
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
  dispatch_real(boxes, [&](auto real) {
    unpacked = unpack<Solid, decltype(real)>(backend, boxes, Solid::kWidth);
  });
  const int64_t axis_count = 2 * batch * groups;
  const int bin_count = bins_for(P, N);
  const int64_t axis_bytes = sizeof(Bins) + bin_count * sizeof(uint64_t);
  const Tensor memory = empty(points, {axis_count, axis_bytes}, ScalarType::Byte);
  Bins* const axes = out<Bins>(memory);
  uint64_t* const masks = reinterpret_cast<uint64_t*>(axes + axis_count);
  const Index<Solid> index{in<Solid>(unpacked), axes, masks, N, groups, bin_count};
  backend.each_row(axis_count, 16, index);
  dispatch_real(points, [&](auto real) {
    using T = decltype(real);
    constexpr int kCount = Backend::kPoints;
    const Locate<Solid, T, kCount> item{index,
                                        in<T>(points),
                                        P,
                                        ceil_div(P, kCount),
                                        all ? out<bool>(result) : nullptr,
                                        all ? nullptr : out<int64_t>(result)};
    backend.each(batch * item.items_per_sample, 1 + 512 / (1 + groups), item);
  });
  return result;
}

// The boxes' number of values says which kind they are.
template <typename Backend>
Tensor locate_points(Tensor points, Tensor boxes, bool all) {
  STD_TORCH_CHECK(points.dim() >= 2 && boxes.dim() >= 2, "points and boxes need two axes or more");
  if (boxes.size(boxes.dim() - 1) == Tilted::kWidth)
    return locate_in<Backend, Tilted>(points, boxes, all);
  return locate_in<Backend, Upright>(points, boxes, all);
}

}  // namespace dp::points
