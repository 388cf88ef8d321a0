// The sizes of the feature maps that deformable attention and aggregation sample.
#pragma once

#include "common/strided.h"

namespace dp::deformable {

constexpr int kMaxLevels = 64;
constexpr int64_t kMaxSide = 1 << 22;  // float32 still holds half pixels exactly up to here
constexpr int kInvalid = -1;

// Each level's (H, W). They are passed by value unless they are already in a GPU's memory.
struct Shapes {
  const int64_t* on_device;
  int64_t listed[2 * kMaxLevels];
  int levels;

  DP_HD int64_t operator[](int i) const { return on_device ? on_device[i] : listed[i]; }

  // Returns the first pixel of a level, or kInvalid unless all levels have `pixels` together.
  DP_HD int64_t start(int level, int64_t pixels) const {
    int64_t total = 0, first = 0;
    for (int i = 0; i < levels; ++i) {
      const int64_t height = (*this)[2 * i], width = (*this)[2 * i + 1];
      if (lesser(height, width) < 0 || greater(height, width) > kMaxSide) return kInvalid;
      first = i == level ? total : first, total += height * width;
    }
    return total == pixels ? first : kInvalid;
  }
};

// Work item: describes the level of one of a query's samples.
struct DescribeSample {
  Shapes shapes;
  int64_t pixels;
  int heads, points;
  int *heights, *widths, *first_rows;

  DP_HD void operator()(int64_t i) const {
    const int level = i % points / (points / shapes.levels);
    const int64_t start = shapes.start(level, pixels);
    const bool is_valid = start != kInvalid;
    heights[i] = is_valid ? shapes[2 * level] : 0, widths[i] = is_valid ? shapes[2 * level + 1] : 0;
    first_rows[i] = is_valid ? start * heads + i / points : kInvalid;
  }
};

// The checked levels of `maps`, which have `pixels` together. Their (H, W) are in `shapes` or, if
// there is none, flat in `sizes`. `Kernels` has the device's `Backend`.
template <typename Kernels>
class Levels {
 public:
  Levels(const char* op, const Tensor& maps, int64_t pixels, int64_t count,
         const std::optional<Tensor>& shapes, Sizes sizes)
      : maps_(maps), pixels_(pixels), shapes_{nullptr, {}, int(count)} {
    STD_TORCH_CHECK(count <= kMaxLevels, "there are too many levels");
    if (shapes) {
      expect_strided(*shapes, "shapes", {count, 2}, ScalarType::Long,
                     shapes->is_cpu() ? *shapes : maps);
      kept_ = contiguous_tensor(*shapes);
      const int64_t* given = in<int64_t>(*kept_);
      if (Kernels::kIsGpu && shapes->device() == maps.device()) {
        shapes_.on_device = given;
        return;
      }
      sizes.assign(given, given + 2 * count);
    }
    STD_TORCH_CHECK(int64_t(sizes.size()) == 2 * count, "shapes has the wrong length");
    std::copy(sizes.begin(), sizes.end(), shapes_.listed);
    STD_TORCH_CHECK(
        shapes_.start(0, pixels) != kInvalid, op,
        ": shapes must hold sizes from 0 to 2^22 whose products H*W add up to S=", pixels);
  }

  // Returns the height, the width and the first row of each sample's level, as [3, samples]. The
  // samples are ordered by head, level and point. There must be some.
  Tensor table(int64_t heads, int64_t points_per_level) const {
    const int64_t points = shapes_.levels * points_per_level;
    const int64_t samples = heads * points;
    const Tensor result = empty(maps_, {3, samples}, ScalarType::Int);
    int* const heights = out<int>(result);
    const DescribeSample describe{shapes_, pixels_,           int(heads),           int(points),
                                  heights, heights + samples, heights + 2 * samples};
    typename Kernels::Backend(maps_).each(samples, 1 << 14, describe);
    return result;
  }

 private:
  const Tensor& maps_;
  int64_t pixels_;
  Shapes shapes_;
  std::optional<Tensor> kept_;
};

}  // namespace dp::deformable
