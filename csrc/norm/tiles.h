// Walks through a tile in strips of vectors, which gives both memory layouts the same inner loops.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::norm::DP_ISA_NAME {

using namespace simd::DP_ISA_NAME;

// Prefetches the value that lies `distance` beyond `at`, unless the distance is zero.
template <typename Stored>
DP_INLINE void prefetch(const Stored* at, int64_t distance) {
  if (distance) __builtin_prefetch(at + distance);
}

// Equally spaced vectors in which each lane stays in one channel. The first `full` of them have all
// their lanes, and the `partial` ones that follow have only `lanes`.
template <typename T>
struct Strip {
  using V = Vec<T>;

  int64_t offset, stride, full, partial, lanes;

  // Calls visit(offset, lanes) for each vector.
  template <typename Visit>
  DP_INLINE void for_each(const Visit& visit) const {
    int64_t at = offset;
    for (int64_t i = 0; i < full; ++i, at += stride) visit(at, kLanes<T>);
    for (int64_t i = 0; i < partial; ++i, at += stride) visit(at, lanes);
  }

  // Returns the sums of a and of a * b in each lane, where terms(offset, lanes) gives a and b.
  template <typename Terms>
  DP_INLINE std::pair<V, V> sum(const Terms& terms) const {
    V sums[2] = {}, products[2] = {};  // Two of each halve the chain of dependent additions.
    const auto add = [&](int which, int64_t at, int64_t count) {
      auto [a, b] = terms(at, count);
      if (count < kLanes<T>) a = keep_first(a, count), b = keep_first(b, count);
      sums[which] += a, products[which] += a * b;
    };
    int64_t at = offset;
    for (int64_t i = 1; i < full; i += 2, at += 2 * stride) {
      add(0, at, kLanes<T>), add(1, at + stride, kLanes<T>);
    }
    if (full % 2) add(0, at, kLanes<T>), at += stride;
    for (int64_t i = 0; i < partial; ++i, at += stride) add(1, at, lanes);
    return {sums[0] + sums[1], products[0] + products[1]};
  }
};

// The pixels in a channels-last strip. Longer strips update their channels' sums less often. On AMD
// Zen 5, shorter ones wrote large tensors up to 25% faster.
constexpr int64_t kSumPixels = 8, kWritePixels = 2;

// A strip of a channels-first tile is one channel. A strip of a channels-last tile is one vector of
// channels in a few pixels, so that memory is still read nearly in order.
template <typename T, bool channels_first>
struct Tile {
  static constexpr int64_t L = kLanes<T>;

  const Layout& layout;
  int64_t slab, number;
  int64_t count = layout.pixels_in(number);

  // Calls visit(strip, its first channel) for each strip.
  template <typename Visit>
  DP_INLINE void for_each_strip(int64_t strip_pixels, const Visit& visit) const {
    const int64_t channels = layout.channels, pixels = layout.pixels, count = this->count;
    const int64_t base = slab * channels * pixels, first = number * layout.tile_pixels;
    if constexpr (channels_first) {
      const int64_t full = count / L, rest = count % L;
      for (int64_t c = 0; c < channels; ++c) {
        visit(Strip<T>{base + c * pixels + first, L, full, rest > 0, rest}, c);
      }
    } else {
      for (int64_t i = 0; i < count; i += strip_pixels) {
        const int64_t rows = lesser(strip_pixels, count - i), at = base + (first + i) * channels;
        int64_t c = 0;
        for (; c + L <= channels; c += L) visit(Strip<T>{at + c, channels, rows, 0, 0}, c);
        if (c < channels) visit(Strip<T>{at + c, channels, 0, rows, channels - c}, c);
      }
    }
  }

  // Gives each lane of a strip its channel's entry of `values`.
  DP_INLINE static Vec<T> per_lane(const T* values, int64_t c) {
    return channels_first ? splat(values[c]) : load(values + c);
  }

  // Prepares `totals`, which has an entry for each channel, for `add_to`.
  DP_INLINE void clear(T* totals) const {
    for (int64_t c = 0; !channels_first && c < layout.channels; c += L) store(totals + c, Vec<T>{});
  }

  // Adds each lane of a strip's sum to its channel's entry of `totals`.
  DP_INLINE static void add_to(T* totals, int64_t c, Vec<T> sum) {
    if (channels_first) {
      totals[c] = sum_lanes(sum);  // This is the channel's only strip.
    } else {
      store(totals + c, load(totals + c) + sum);
    }
  }
};

}  // namespace dp::norm::DP_ISA_NAME
