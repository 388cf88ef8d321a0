// How deformable attention's GPU kernels divide their work. A thread block takes one head of a tile
// of neighbouring queries, which tend to sample the same pixels. A group of threads takes one
// query, and each of its threads locates one sample at a time.
#pragma once

#include "deformable/binding.h"
#include "deformable/sample.cuh"

namespace dp::deformable::gpu {

using namespace simd::gpu;

template <typename Real>
constexpr int kQueries = 128 / sizeof(Real);  // in a tile
template <typename Real>
constexpr int kThreads = kQueries<Real> * kGroupSize;
constexpr int kBand = 4;  // the rows of pixels in a tile, if there is a query at each

// Four values that one instruction reads from shared memory, such as those of a sample's corners.
template <typename T>
struct alignas(sizeof(T) < 4 ? 4 : 16) Vector4 {
  T of[4];
};

// This thread's channels in every row of a matrix, for the block of `count` channels at
// `first_row`.
template <typename T>
class Rows {
 public:
  DP_INLINE Rows(T* first_row, int64_t channels, int count)
      : first_(first_row + group_rank() * kRowUnit),
        channels_(channels),
        end_(group_rank() * kRowUnit < count ? INT32_MAX : 0) {}

  // False for row -1, and for a thread beyond the block's channels.
  DP_INLINE bool has(unsigned row) const { return row < end_; }

  DP_INLINE T* operator[](unsigned row) const {
    return advanced(first_, row, channels_ * sizeof(T));
  }

  template <typename Real>
  DP_INLINE Channels<Real, 1> load(int row) const {
    using Stored = Unit<std::remove_const_t<T>>;
    Stored unit = {};
    if (has(row)) unit = *reinterpret_cast<const Stored*>((*this)[row]);
    const auto [a, b, c, d] = unit.values;
    return {{{Real(a), Real(b), Real(c), Real(d)}}};
  }

 private:
  T* first_;
  unsigned channels_, end_;
};

DP_INLINE int group_index() { return threadIdx.x / kGroupSize; }

// The query that comes i-th. If there are as many queries as pixels, they most likely are the
// pixels, as in an encoder. Going down the columns of each band of rows then makes tiles square.
DP_INLINE int64_t query_in_turn(const Problem& p, int64_t i) {
  if (p.queries != p.pixels) return i;
  unsigned rest = i;
  for (int sample = 0; sample < p.points; sample += p.points_per_level) {
    const unsigned height = p.heights[sample], width = p.widths[sample];
    if (rest < height * width) {
      const unsigned top = rest / (kBand * width) * kBand, in_band = rest - top * width;
      const unsigned rows = lesser<unsigned>(height - top, kBand);
      return i - in_band + in_band % rows * width + in_band / rows;
    }
    rest -= height * width;
  }
  return i;
}

// A problem, and how many tiles each sample of its batch has. A block is one head of one tile.
struct TiledProblem : Problem {
  int64_t tiles, blocks;
};

// The head of the query that this thread's group takes in a block.
template <typename Stored, typename Real = Widened<Stored>>
class QueryHead {
 public:
  DP_INLINE QueryHead(const TiledProblem& p, int64_t block) : p_(p) {
    const int64_t tile = block / p.heads, b = tile / p.tiles;
    const int64_t turn = (tile - b * p.tiles) * kQueries<Real> + group_index();
    head_ = block - tile * p.heads;
    row_ = turn < p.queries ? (b * p.queries + query_in_turn(p, turn)) * p.heads + head_ : -1;
    value_offset = b * p.pixels * p.heads * p.channels;
  }

  // A group beyond the last query has none, but still takes part in exchanges and barriers.
  DP_INLINE bool has_query() const { return row_ >= 0; }
  DP_INLINE bool has_sample(int i) const { return has_query() && i < p_.points; }
  DP_INLINE int64_t sample_index(int i) const { return row_ * p_.points + i; }
  DP_INLINE Stored* result() const { return static_cast<Stored*>(p_.result) + row_ * p_.channels; }

  // A sample that does not exist has no pixels.
  DP_INLINE Sample<Real> sample(int i) const {
    if (!has_sample(i)) return {};
    const int at = head_ * p_.points + i;
    return Sample<Real>::at(static_cast<const Real*>(p_.locations) + 2 * sample_index(i),
                            static_cast<const Real*>(p_.weights)[sample_index(i)], p_.heights[at],
                            p_.widths[at], p_.heads, p_.first_rows[at]);
  }

  DP_INLINE Rows<const Stored> value(int64_t first, int count) const {
    return {static_cast<const Stored*>(p_.value) + value_offset + first, p_.channels, count};
  }

  int64_t value_offset;  // of the sample of the batch

 private:
  const Problem& p_;
  int64_t row_;
  int head_;
};

}  // namespace dp::deformable::gpu
