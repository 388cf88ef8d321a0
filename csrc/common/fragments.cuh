// Rows of 16-bit channels, in the registers from which tensor cores read them.
//
// A group is 32 channels. Of eight rows' groups, lane (g, t) holds channels 8t to 8t + 7 of row g,
// which it loads as one uint4. Word n of those is an 8 x 8 matrix whose column 2t + e is channel
// 8t + 2n + e. That order does no harm, since a product's terms may be summed in any order.
#pragma once

#include "common/ptx.cuh"

namespace dp {

constexpr int kGroup = 32;   // channels
constexpr int kVector = 8;   // channels in a uint4
constexpr int kVectors = 4;  // in a group
constexpr int kGroupBytes = kVectors * sizeof(uint4);

DP_DEVICE int warp_index() { return threadIdx.x / kWarp; }
DP_DEVICE int lane_index() { return threadIdx.x % kWarp; }
DP_DEVICE int lane_g() { return threadIdx.x % kWarp / 4; }
DP_DEVICE int lane_t() { return threadIdx.x % 4; }

// The channel in a column of word n.
DP_HD constexpr int channel_at(int n, int column) { return column / 2 * 8 + 2 * n + column % 2; }

// The inverse of `channel_at`.
DP_HD constexpr int word_of(int channel) { return channel % 8 / 2; }
DP_HD constexpr int column_of(int channel) { return channel / 8 * 2 + channel % 2; }

DP_DEVICE uint32_t word(const uint4& vector, int n) {
  return n == 0 ? vector.x : n == 1 ? vector.y : n == 2 ? vector.z : vector.w;
}

// Returns the vector whose word n is word_at(n).
template <typename Words>
DP_DEVICE uint4 vector_of(const Words& word_at) {
  return {word_at(0), word_at(1), word_at(2), word_at(3)};
}

DP_DEVICE uint4 transposed(const uint4& vector) {
  return vector_of([&](int n) { return ptx::transposed(word(vector, n)); });
}

// Lane t of each four gets word t of the four lanes, in their order.
DP_DEVICE uint4 exchange_words(const uint4& vector) {
  uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
  transpose_over_lanes(words, 1, kAllLanes);
  return {words[0], words[1], words[2], words[3]};
}

// The groups of 16 rows, in the order in which a product takes its first factor from registers.
struct Rows16 {
  uint4 halves[2];

  static DP_DEVICE Rows16 of(const uint4& upper, const uint4& lower) {
    return {{{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}}};
  }

  // For rows that many products use. The assembler would keep them as they were loaded, and reorder
  // them before each product. It cannot do that past a zero that it does not know.
  static DP_DEVICE Rows16 kept(const uint4& upper, const uint4& lower) {
    const auto copy = [](const uint4& given) {
      return vector_of([&](int n) { return word(given, n) ^ blockIdx.y; });
    };
    return of(copy(upper), copy(lower));
  }
};

// Adds the dot products of 16 rows' groups with eight other rows' to `sums`.
template <typename T>
DP_DEVICE void add_dots(float (&sums)[4], const Rows16& rows, const uint4& others) {
  ptx::mma<T>(sums, rows.halves[0], others.x, others.y);
  ptx::mma<T>(sums, rows.halves[1], others.z, others.w);
}

// Sums one group of 16 rows in eight ways, with the factors b0 and b1 on the upper and the lower
// rows. Those rows are given `transposed`. The rows of `low` are the channels of words 0 and 1, and
// those of `high` the channels of words 2 and 3.
template <typename T>
DP_DEVICE void add_by_channel(float (&low)[4], float (&high)[4], const uint4& upper,
                              const uint4& lower, uint32_t b0, uint32_t b1) {
  ptx::mma<T>(low, {upper.x, upper.y, lower.x, lower.y}, b0, b1);
  ptx::mma<T>(high, {upper.z, upper.w, lower.z, lower.w}, b0, b1);
}

// Rounds the upper (0) or the lower (1) eight rows of four products, which become a vector's words.
template <typename T>
DP_DEVICE uint4 rounded(const float (&sums)[4][4], int half, float scale = 1) {
  return vector_of([&](int n) {
    return ptx::pack<T>(scale * sums[n][2 * half], scale * sums[n][2 * half + 1]);
  });
}

// Divides float32 values by a power of two, so that the largest in the warp fits in T, and returns
// that power. Gradients under a loss scale could otherwise overflow float16 on their way.
template <typename T, int kCount>
DP_DEVICE float fit_range(float* values) {
  if constexpr (!kIsHalf<T>) return 1;
  const auto largest_exponent = [&](bool only_finite) {
    float largest = 0;
    DP_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (!only_finite || fabsf(values[i]) < INFINITY) largest = fmaxf(largest, fabsf(values[i]));
    }
    return -ptx::warp_min(-int(__float_as_uint(largest) >> 23));
  };
  int exponent = largest_exponent(false);
  if (exponent == 255) exponent = largest_exponent(true);  // or all finite values would vanish
  const int unit = greater(exponent - 14, 127 - 40);       // a biased exponent
  DP_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] *= __uint_as_float((254 - unit) << 23);
  return __uint_as_float(unit << 23);
}

}  // namespace dp
