// Where attention's CUDA kernels find their tokens. They take 16-bit heads of 32 channels, which is
// one group of common/fragments.cuh. Their softmax statistics are in base 2, as Triton's are.
#pragma once

#include "common/fragments.cuh"

namespace dp::attention::gpu {

// A tensor [B, heads, rows, 32] whose channels are contiguous, and aligned for 16-byte loads.
struct Operand {
  char* data;
  int64_t per_sample, per_head;  // in bytes
  unsigned per_row;
};

struct Problem {
  Operand q, k, v, out;
  float* lse;                  // [B, heads, rows]
  const int64_t* key_lengths;  // [B], or null
  int heads;
  int queries, keys;  // the most in one sequence
  int rows;           // of one sample's queries
  // With a window, the rows are the pixels of an image, and each window is one sequence.
  int window, height, width, windows_across, windows;
  float scale;
  float factor;  // the scale in base 2
};

// One head of one operand in one sample.
struct Head {
  char* data;
  unsigned per_row;

  template <typename Vector>
  DP_DEVICE Vector* at(int row, int vector) const {
    return advanced(reinterpret_cast<Vector*>(data) + vector, row, per_row);
  }
};

// The tokens that attend to each other.
class alignas(16) Sequence {
 public:
  Sequence() = default;

  // `index` counts through the heads, then the windows, then the samples.
  DP_DEVICE Sequence(const Problem& p, unsigned index)
      : index(index),
        queries(p.queries),
        keys(p.keys),
        origin_(0),
        skipped_(0),
        reciprocal_(0),
        b_(index / p.heads / p.windows),
        head_(index % p.heads) {
    if (p.key_lengths) keys = clamp<int64_t>(p.key_lengths[b_], 0, p.keys);
    if (!p.window) return;
    const unsigned window = index / p.heads - b_ * p.windows;
    const int top = window / p.windows_across * p.window;
    const int left = window % p.windows_across * p.window;
    const unsigned columns = lesser(p.window, p.width - left);
    queries = columns * lesser(p.window, p.height - top);
    keys = queries;
    origin_ = top * p.width + left;
    skipped_ = p.width - columns;
    reciprocal_ = (1u << 31) / columns + 1;
  }

  // The thread block's sequence, in shared memory, since the kernels have no registers to spare.
  static DP_DEVICE const Sequence& shared(const Problem& p, unsigned index) {
    __shared__ Sequence sequence;
    if (threadIdx.x == 0) sequence = Sequence(p, index);
    __syncthreads();
    return sequence;
  }

  // A token's row in the operands.
  DP_DEVICE int row(int token) const {
    return origin_ + token + __umulhi(2 * token, reciprocal_) * skipped_;
  }

  DP_DEVICE Head head(const Operand& x) const {
    return {x.data + (b_ * x.per_sample + head_ * x.per_head), x.per_row};
  }

  DP_DEVICE float* lse(const Problem& p) const {
    return p.lse + (int64_t(b_) * p.heads + head_) * p.rows;
  }

  // Loads this lane's vector of a token, or zeros for a token from `count` on.
  DP_DEVICE uint4 load(const Operand& x, int token, int count) const {
    return token < count ? __ldg(head(x).at<uint4>(row(token), lane_t())) : uint4{};
  }

  // Stores a token whose channels 8n + 2t and 8n + 2t + 1 are word n of lane t's `words`.
  DP_DEVICE void store(const Operand& x, int token, int count, const uint4& words) const {
    const uint4 vector = exchange_words(words);
    if (token < count) *head(x).at<uint4>(row(token), lane_t()) = vector;
  }

  unsigned index;
  int queries, keys;

 private:
  int origin_;
  unsigned skipped_;     // the pixels between the end of a window's row and the next row
  unsigned reciprocal_;  // 2^31 over the window's columns, which is exact enough up to 1024
  unsigned b_, head_;
};

// Tokens in shared memory, as 8 x 8 matrices. The two spare rows put the vectors of neighbouring
// tokens on different banks.
template <int kTokens>
struct Tokens {
  uint4 matrices[kTokens / 8][kVectors][10];

  DP_DEVICE uint4& at(int token, int vector) { return matrices[token / 8][vector][token % 8]; }

  // This lane's vector of the eight tokens from 8 * `eighth` on.
  DP_DEVICE uint4 vector(int eighth) const { return matrices[eighth][lane_t()][lane_g()]; }

  // Sixteen tokens and 16 channels, as the second factors of two products that sum over tokens.
  DP_DEVICE uint4 by_channel(int sixteenth, int half) const {
    const int lane = lane_index();
    return ptx::load_matrices<true>(
        &matrices[2 * sixteenth + lane / 8 % 2][2 * half + lane / 16][lane % 8]);
  }
};

// Adds the product of weights [16 rows, 16 tokens] and those tokens' channels to `sums`, for each
// of several blocks of rows.
template <typename T, int kBlocks, int kTokens>
DP_DEVICE void add_weighted(float (&sums)[kBlocks][4][4], const uint4 (&weights)[kBlocks],
                            const Tokens<kTokens>& tokens, int sixteenth) {
  DP_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint4 channels = tokens.by_channel(sixteenth, half);
    DP_UNROLL
    for (int m = 0; m < kBlocks; ++m) {
      ptx::mma<T>(sums[m][2 * half], weights[m], channels.x, channels.y);
      ptx::mma<T>(sums[m][2 * half + 1], weights[m], channels.z, channels.w);
    }
  }
}

// Rounds two neighbouring products into the first factor of another.
template <typename T>
DP_DEVICE uint4 as_factor(const float (&left)[4], const float (&right)[4]) {
  return {ptx::pack<T>(left[0], left[1]), ptx::pack<T>(left[2], left[3]),
          ptx::pack<T>(right[0], right[1]), ptx::pack<T>(right[2], right[3])};
}

}  // namespace dp::attention::gpu
