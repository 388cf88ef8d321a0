// The lift's weight, in the order in which tensor cores read it.
//
// It is cut into squares that each map a source group of channels to a target group. A square is
// four vectors for each lane, ordered so that a product's result is a group as
// common/fragments.cuh describes it. An instruction takes each factor from neighbouring registers,
// so the forward makes the weight the second factor and the backward makes it the first.
#pragma once

#include "common/fragments.cuh"

namespace dp::lift::gpu {

constexpr int kSquareVectors = kGroup * kVectors;

// The squares [Z, source groups, target groups].
struct Squares {
  uint4* data;
  int source_groups, target_groups;

  DP_DEVICE const uint4* at(int z, int source, int target) const {
    const unsigned square = (z * source_groups + source) * target_groups + target;
    return data + (square * kSquareVectors + lane_index());
  }
};

// Adds the product of one group of a tile's four rows of cells and a square to `sums`, which are
// [pair of rows, word, cell and channel].
template <typename T>
DP_DEVICE void add_by_cell(float (&sums)[2][4][4], const uint4 (&rows)[4], const uint4* square) {
  DP_UNROLL
  for (int n = 0; n < 4; ++n) {
    const uint4 weights = __ldg(square + n * kWarp);
    add_dots<T>(sums[0][n], Rows16::of(rows[0], rows[1]), weights);
    add_dots<T>(sums[1][n], Rows16::of(rows[2], rows[3]), weights);
  }
}

// The same product, transposed: `sums` are [row, pair of words, channel and cell]. The square must
// have been packed as a first factor.
template <typename T, typename Rows>
DP_DEVICE void add_transposed(float (&sums)[4][2][4], const Rows& rows, const uint4* square) {
  DP_UNROLL
  for (int k = 0; k < 4; ++k) {
    const uint4 weights = __ldg(square + k * kWarp);
    DP_UNROLL
    for (int row = 0; row < 4; ++row) {
      const uint4 cells = rows(row);
      ptx::mma<T>(sums[row][k / 2], weights, word(cells, k % 2 * 2), word(cells, k % 2 * 2 + 1));
    }
  }
}

// Work item: fills one vector of the squares, from a weight [Z, sources, targets] with any strides.
struct PackWeight {
  Squares squares;
  const uint16_t* weight;
  int64_t per_level, per_source, per_target;
  int sources, targets;
  bool is_first_factor;

  DP_DEVICE void operator()(unsigned i) const {
    const unsigned square = i / kSquareVectors;
    const unsigned row = square / squares.target_groups;
    const int z = row / squares.source_groups;
    const int k = i / kWarp % 4;
    squares.data[i] = vector_of([&](int n) {
      const int source_word = is_first_factor ? k % 2 * 2 + n / 2 : n;
      const int target_word = is_first_factor ? k / 2 * 2 + n % 2 : k;
      const int source = row % squares.source_groups * kGroup + channel_at(source_word, i % 4 * 2);
      const int target =
          square % squares.target_groups * kGroup + channel_at(target_word, i % kWarp / 4);
      return value(z, source, target) | value(z, source + 1, target) << 16;
    });
  }

 private:
  DP_DEVICE uint32_t value(int z, int source, int target) const {
    if (source >= sources || target >= targets) return 0;
    return weight[z * per_level + source * per_source + target * per_target];
  }
};

}  // namespace dp::lift::gpu
