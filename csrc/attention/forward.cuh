// Attention's forward pass in CUDA.
//
// At 32 channels the exponentials take longer than the products, so the two must overlap. The usual
// online softmax prevents that, as no exponential can start before a block's maximum is known. Here
// a query keeps its old maximum as the reference for as long as no weight grows too large. Floating
// point loses nothing by that, and most steps need no maximum, exchange or rescaling.
#pragma once

#include <float.h>

#include "attention/sequence.cuh"

namespace dp::attention::gpu {

constexpr int kQueryBlocks = 2;  // of 16 queries, in a warp
constexpr int kForwardThreads = 8 * kWarp;
constexpr int kBlockQueries = kForwardThreads / kWarp * kQueryBlocks * 16;
constexpr int kTileKeys = 128;  // which a thread block copies to shared memory at a time
constexpr int kStepKeys = 16;
constexpr float kLargestWeight = 32768;  // which float16 holds

struct KeyTile {
  Tokens<kTileKeys> keys, values;

  DP_DEVICE void start_copy(const Problem& p, const Sequence& sequence, int first) {
    DP_UNROLL
    for (int part = 0; part < kTileKeys; part += kForwardThreads / kVectors) {
      const int token = part + threadIdx.x / kVectors;
      const bool exists = first + token < sequence.keys;
      const int row = sequence.row(exists ? first + token : 0);
      const int t = lane_t();
      ptx::start_copy(&keys.at(token, t), sequence.head(p.k).at<uint4>(row, t), exists);
      ptx::start_copy(&values.at(token, t), sequence.head(p.v).at<uint4>(row, t), exists);
    }
  }
};

// A warp's queries, and their sums over the keys so far. Lane (g, t) has rows g and 8 + g of each
// block of 16.
template <typename T>
class Queries {
 public:
  DP_DEVICE Queries(const Problem& p, const Sequence& sequence, int first)
      : first_(first + lane_g()), factor_(p.factor) {
    DP_UNROLL
    for (int m = 0; m < kQueryBlocks; ++m) {
      queries_[m] = Rows16::kept(sequence.load(p.q, first_ + 16 * m, sequence.queries),
                                 sequence.load(p.q, first_ + 16 * m + 8, sequence.queries));
    }
    DP_UNROLL
    for (int r = 0; r < kRows; ++r) reference_[r] = -FLT_MAX;
  }

  // Takes one step of a tile, from which on `left` keys exist. It must be careful if it is the
  // sequence's first, or if it is not full.
  DP_DEVICE void attend(const KeyTile& tile, int step, int left, bool is_careful) {
    Scores scores;
    Weights weights;
    float sums[kRows];
    if (!is_careful) {
      multiply(scores, tile, step);
      exponentiate(weights, sums, scores);
      float total = sums[0];
      DP_UNROLL
      for (int r = 1; r < kRows; ++r) total += sums[r];
      is_careful = __any_sync(kAllLanes, !(total <= kLargestWeight));
    }
    if (is_careful) {
      multiply(scores, tile, step);
      raise_references(scores, left);
      exponentiate(weights, sums, scores);
    }
    DP_UNROLL
    for (int r = 0; r < kRows; ++r) total_[r] += sums[r];
    DP_UNROLL
    for (int k = 0; k < kStepKeys / 16; ++k) {
      add_weighted<T>(out_, weights[k], tile.values, step * kStepKeys / 16 + k);
    }
  }

  DP_DEVICE void store(const Problem& p, const Sequence& sequence) const {
    DP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float total = total_[r] + __shfl_xor_sync(kAllLanes, total_[r], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      const bool is_empty = total == 0;
      const int token = first_ + 8 * r;
      const float scale = is_empty ? 0 : ptx::reciprocal(total);
      sequence.store(p.out, token, sequence.queries, rounded<T>(out_[r / 2], r % 2, scale));
      if (token < sequence.queries && lane_t() == 0) {
        sequence.lse(p)[sequence.row(token)] = is_empty ? 0 : reference_[r] + __log2f(total);
      }
    }
  }

 private:
  static constexpr int kRows = 2 * kQueryBlocks;
  static constexpr int kEighths = kStepKeys / 8;
  using Scores = float[kQueryBlocks][kEighths][4];
  using Weights = uint4[kStepKeys / 16][kQueryBlocks];

  DP_DEVICE void multiply(Scores& scores, const KeyTile& tile, int step) const {
    DP_UNROLL
    for (int n = 0; n < kEighths; ++n) {
      const uint4 keys = tile.keys.vector(step * kEighths + n);
      DP_UNROLL
      for (int m = 0; m < kQueryBlocks; ++m) {
        DP_UNROLL
        for (int k = 0; k < 4; ++k) scores[m][n][k] = 0;
        add_dots<T>(scores[m][n], queries_[m], keys);
      }
    }
  }

  // `sums` are this lane's parts of the step's.
  DP_DEVICE void exponentiate(Weights& weights, float (&sums)[kRows], Scores& scores) const {
    DP_UNROLL
    for (int n = 0; n < kEighths; ++n) {
      DP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* pair = scores[r / 2][n] + r % 2 * 2;
        pair[0] = ptx::exp2(pair[0] * factor_ - reference_[r]);
        pair[1] = ptx::exp2(pair[1] * factor_ - reference_[r]);
        sums[r] = n ? sums[r] + (pair[0] + pair[1]) : pair[0] + pair[1];
      }
      if (n % 2 == 0) continue;
      DP_UNROLL
      for (int m = 0; m < kQueryBlocks; ++m) {
        weights[n / 2][m] = as_factor<T>(scores[m][n - 1], scores[m][n]);
      }
    }
  }

  // Masks the keys from `left` on, and makes each reference at least the step's largest score.
  DP_DEVICE void raise_references(Scores& scores, int left) {
    DP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float largest = -INFINITY;
      DP_UNROLL
      for (int k = 0; k < 2 * kEighths; ++k) {
        float& score = scores[r / 2][k / 2][r % 2 * 2 + k % 2];
        if (k / 2 * 8 + k % 2 >= left - 2 * lane_t()) score = -INFINITY;
        largest = fmaxf(largest, score);
      }
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      const float raised = fmaxf(reference_[r], largest * factor_);
      const float shrink = ptx::exp2(reference_[r] - raised);
      reference_[r] = raised;
      total_[r] *= shrink;
      DP_UNROLL
      for (int k = 0; k < 8; ++k) out_[r / 2][k / 2][r % 2 * 2 + k % 2] *= shrink;
    }
  }

  int first_;
  float factor_;
  Rows16 queries_[kQueryBlocks];
  float reference_[kRows];
  float total_[kRows] = {};
  float out_[kQueryBlocks][4][4] = {};
};

// A thread block takes one of the `parts` of a sequence's queries.
template <typename T>
__global__ void __launch_bounds__(kForwardThreads, 2) forward_kernel(Problem p, unsigned parts) {
  __shared__ KeyTile tiles[2];
  const Sequence& sequence = Sequence::shared(p, blockIdx.x / parts);
  const int first_query = blockIdx.x % parts * kBlockQueries + warp_index() * kQueryBlocks * 16;
  tiles[0].start_copy(p, sequence, 0);
  Queries<T> queries(p, sequence, first_query);
  for (int first = 0; first < sequence.keys; first += kTileKeys) {
    const int turn = first / kTileKeys % 2;
    const int left = sequence.keys - first;
    ptx::finish_copies();
    __syncthreads();
    if (left > kTileKeys) tiles[1 - turn].start_copy(p, sequence, first + kTileKeys);
    if (first_query >= sequence.queries) continue;
    if (left >= kTileKeys) {
      DP_UNROLL
      for (int step = 0; step < kTileKeys / kStepKeys; ++step) {
        queries.attend(tiles[turn], step, kStepKeys, step == 0 && first == 0);
      }
      continue;
    }
    DP_KEEP_LOOP
    for (int step = 0; step * kStepKeys < left; ++step) {
      queries.attend(tiles[turn], step, left - step * kStepKeys, true);
    }
  }
  ptx::finish_copies();
  queries.store(p, sequence);
}

}  // namespace dp::attention::gpu
