// Attention's backward pass in CUDA, with five products and one exponential for each score.
//
// A thread block keeps 256 keys in registers, and walks through the queries in tiles. Each warp
// finds the gradients of its keys' scores and leaves them in shared memory. From there, during the
// next tile, each warp takes a piece of the queries' gradient over all the block's keys. A sequence
// with more keys has several blocks, which add their pieces atomically.
#pragma once

#include "attention/sequence.cuh"
#include "common/atomics.cuh"

namespace dp::attention::gpu {

constexpr int kBackwardThreads = 8 * kWarp;
constexpr int kBlockKeys = kBackwardThreads;
constexpr int kTileQueries = 32;
constexpr int kTileSums = kTileQueries * kGroup;

struct Gradients {
  Operand out, q, k, v;
  float* query_sums;  // [sequences, tiles, kTileSums], or null if one block has all the keys
  unsigned tiles;     // of queries, in the longest sequence
};

// A tile's queries in shared memory.
struct QueryTile {
  Tokens<kTileQueries> queries, grads;
  // For each pair of queries: minus their log-sum-exps, then minus their outputs' dot products with
  // their gradients.
  alignas(16) float statistics[kTileQueries / 2][4];
};

// Copies a tile's queries to shared memory. Half of the threads each take a vector of a query, and
// its log-sum-exp. The others take that vector of its output and of the output's gradient.
template <typename T>
class QueryCopier {
 public:
  static constexpr int kHalf = kBackwardThreads / 2;

  // `outputs` is shared memory for a vector from each thread of the second half.
  DP_DEVICE QueryCopier(const Problem& p, const Gradients& grad, const Sequence& sequence,
                        uint4* outputs)
      : p_(p), grad_(grad), sequence_(sequence), output_(outputs + threadIdx.x % kHalf) {}

  DP_DEVICE void start(QueryTile& to, int tile) {
    const bool exists = tile * kTileQueries + token() < sequence_.queries;
    const int row = sequence_.row(exists ? tile * kTileQueries + token() : 0);
    if (has_queries()) {
      lse_ = exists ? __ldg(sequence_.lse(p_) + row) : 0;
      ptx::start_copy(&own(to), sequence_.head(p_.q).at<uint4>(row, lane_t()), exists);
    } else {
      ptx::start_copy(&own(to), sequence_.head(grad_.out).at<uint4>(row, lane_t()), exists);
      ptx::start_copy(output_, sequence_.head(p_.out).at<uint4>(row, lane_t()), exists);
    }
  }

  DP_DEVICE void finish(QueryTile& to) const {
    ptx::finish_copies();
    const float statistic = has_queries() ? lse_ : dot(own(to), *output_);
    if (lane_t() == 0)
      to.statistics[token() / 2][threadIdx.x / kHalf * 2 + token() % 2] = -statistic;
  }

 private:
  static DP_DEVICE bool has_queries() { return threadIdx.x < kHalf; }
  static DP_DEVICE int token() { return threadIdx.x % kHalf / kVectors; }

  static DP_DEVICE uint4& own(QueryTile& tile) {
    return (has_queries() ? tile.queries : tile.grads).at(token(), lane_t());
  }

  static DP_DEVICE float dot(const uint4 a, const uint4 b) {
    float sum = 0;
    DP_UNROLL
    for (int k = 0; k < kVector; ++k) {
      sum += ptx::unpack<T>(word(a, k / 2), k % 2) * ptx::unpack<T>(word(b, k / 2), k % 2);
    }
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    return sum + __shfl_xor_sync(kAllLanes, sum, 2);
  }

  const Problem& p_;
  const Gradients& grad_;
  const Sequence& sequence_;
  uint4* output_;
  float lse_ = 0;
};

// The gradients of a tile's scores, as 8 x 8 matrices [queries / 8, keys / 8] with a key in a row.
struct ScoreGradients {
  uint4 rows[kTileQueries / 8][kBlockKeys];

  DP_DEVICE uint32_t& word(int query_eighth, int key_eighth) {
    return reinterpret_cast<uint32_t*>(&rows[query_eighth][8 * key_eighth])[lane_index()];
  }
};

// A warp's 32 keys with their values, and the gradients of both.
template <typename T>
class Keys {
 public:
  DP_DEVICE Keys(const Problem& p, const Sequence& sequence, int first_of_block)
      : first_(first_of_block + warp_index() * kWarp + lane_g()),
        left_(sequence.keys - first_),
        factor_(p.factor) {
    DP_UNROLL
    for (int m = 0; m < 2; ++m) {
      const auto load = [&](const Operand& x) {
        return Rows16::kept(sequence.load(x, first_ + 16 * m, sequence.keys),
                            sequence.load(x, first_ + 16 * m + 8, sequence.keys));
      };
      keys_[m] = load(p.k);
      values_[m] = load(p.v);
    }
  }

  DP_DEVICE void share(Tokens<kBlockKeys>& tokens) const {
    DP_UNROLL
    for (int r = 0; r < 4; ++r) {
      tokens.matrices[4 * warp_index() + r][lane_t()][lane_g()] =
          vector_of([&](int n) { return word(keys_[r / 2].halves[n / 2], n % 2 * 2 + r % 2); });
    }
  }

  // `take` never writes the scores of keys that do not exist, so they are cleared once.
  DP_DEVICE void clear_missing(ScoreGradients& scores) const {
    DP_UNROLL
    for (int r = 0; r < 4; ++r) {
      if (has_key(r)) continue;
      DP_UNROLL
      for (int n = 0; n < kTileQueries / 8; ++n) scores.word(n, 4 * warp_index() + r) = 0;
    }
  }

  // Adds the terms of 16 of a tile's queries, and writes the gradients of their scores.
  DP_DEVICE void take(const QueryTile& tile, int sixteenth, ScoreGradients& scores) {
    float weights[2][2][4] = {};
    float grads[2][2][4];
    DP_UNROLL
    for (int n = 0; n < 2; ++n) {
      const int eighth = 2 * sixteenth + n;
      const uint4 queries = tile.queries.vector(eighth);
      const uint4 upstream = tile.grads.vector(eighth);
      const float4 pair = *reinterpret_cast<const float4*>(tile.statistics[4 * eighth + lane_t()]);
      DP_UNROLL
      for (int m = 0; m < 2; ++m) {
        DP_UNROLL
        for (int k = 0; k < 4; ++k) grads[m][n][k] = k % 2 ? pair.w : pair.z;
        add_dots<T>(weights[m][n], keys_[m], queries);
        add_dots<T>(grads[m][n], values_[m], upstream);
        DP_UNROLL
        for (int k = 0; k < 4; ++k) {
          weights[m][n][k] = ptx::exp2(weights[m][n][k] * factor_ + (k % 2 ? pair.y : pair.x));
          grads[m][n][k] *= weights[m][n][k];
        }
      }
    }
    uint4 weight_factors[2], grad_factors[2];
    DP_UNROLL
    for (int m = 0; m < 2; ++m) {
      weight_factors[m] = as_factor<T>(weights[m][0], weights[m][1]);
      grad_factors[m] = as_factor<T>(grads[m][0], grads[m][1]);
    }
    add_weighted<T>(grad_values_, weight_factors, tile.grads, sixteenth);
    add_weighted<T>(grad_keys_, grad_factors, tile.queries, sixteenth);
    DP_UNROLL
    for (int r = 0; r < 4; ++r) {
      DP_UNROLL
      for (int n = 0; n < 2; ++n) {
        const uint32_t pair = word(grad_factors[r / 2], 2 * n + r % 2);
        if (has_key(r)) scores.word(2 * sixteenth + n, 4 * warp_index() + r) = pair;
      }
    }
  }

  // A key beyond its sample's length has gradients of zero.
  DP_DEVICE void store(const Problem& p, const Gradients& grad, const Sequence& sequence) const {
    const int stored = p.window ? sequence.keys : p.keys;
    DP_UNROLL
    for (int r = 0; r < 4; ++r) {
      const uint4 key = rounded<T>(grad_keys_[r / 2], r % 2, p.scale);
      const uint4 value = rounded<T>(grad_values_[r / 2], r % 2);
      sequence.store(grad.k, first_ + 8 * r, stored, has_key(r) ? key : uint4{});
      sequence.store(grad.v, first_ + 8 * r, stored, has_key(r) ? value : uint4{});
    }
  }

 private:
  DP_DEVICE bool has_key(int r) const { return 8 * r < left_; }

  int first_, left_;
  float factor_;
  Rows16 keys_[2], values_[2];
  float grad_keys_[2][4][4] = {};
  float grad_values_[2][4][4] = {};
};

// A warp's piece of a tile's gradient: 16 channels of eight queries, transposed.
template <typename T>
struct Piece {
  float sums[4] = {};

  static DP_DEVICE int half() { return warp_index() % 2; }
  static DP_DEVICE int eighth() { return warp_index() / 2; }

  // The 32 sums that this thread shares with seven others.
  static DP_DEVICE float* in_memory(const Gradients& grad, const Sequence& sequence, int tile) {
    return grad.query_sums +
           ((int64_t(sequence.index) * grad.tiles + tile) * kTileSums + threadIdx.x / 8 * 32);
  }

  DP_DEVICE void store(const Problem& p, const Gradients& grad, const Sequence& sequence,
                       int tile) const {
    const uint32_t low = ptx::transposed(ptx::pack<T>(p.scale * sums[0], p.scale * sums[1]));
    const uint32_t high = ptx::transposed(ptx::pack<T>(p.scale * sums[2], p.scale * sums[3]));
    const int token = tile * kTileQueries + 8 * eighth() + lane_g();
    if (token >= sequence.queries) return;
    uint32_t* words =
        sequence.head(grad.q).template at<uint32_t>(sequence.row(token), 8 * half() + lane_t());
    words[0] = low;
    words[4] = high;
  }
};

// The channels of a warp's piece in all the block's keys.
template <typename T>
class KeyChannels {
 public:
  explicit DP_DEVICE KeyChannels(const Tokens<kBlockKeys>& keys) {
    const int lane = lane_index();
    DP_UNROLL
    for (int k = 0; k < kBlockKeys / 16; ++k) {
      factors_[k] = ptx::load_matrices<true>(
          &keys.matrices[2 * k + lane / 16][2 * Piece<T>::half() + lane / 8 % 2][lane % 8]);
    }
  }

  DP_DEVICE Piece<T> times(const ScoreGradients& scores) const {
    Piece<T> piece;
    DP_UNROLL
    for (int k = 0; k < kBlockKeys / kWarp; ++k) {
      const uint4 grads =
          ptx::load_matrices<true>(&scores.rows[Piece<T>::eighth()][k * kWarp + lane_index()]);
      ptx::mma<T>(piece.sums, factors_[2 * k], grads.x, grads.y);
      ptx::mma<T>(piece.sums, factors_[2 * k + 1], grads.z, grads.w);
    }
    return piece;
  }

 private:
  uint4 factors_[kBlockKeys / 16];
};

// A thread block takes one of the `parts` of a sequence's keys.
template <typename T, bool kAdds>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    backward_kernel(Problem p, Gradients grad, unsigned parts) {
  __shared__ QueryTile tiles[2];
  __shared__ uint4 outputs[QueryCopier<T>::kHalf];
  __shared__ union {
    Tokens<kBlockKeys> keys;
    ScoreGradients scores[2];
  } shared;
  const Sequence& sequence = Sequence::shared(p, blockIdx.x / parts);
  const int first_key = blockIdx.x % parts * kBlockKeys;
  QueryCopier<T> copier(p, grad, sequence, outputs);
  const bool has_work = !kAdds || first_key < sequence.keys;
  if (has_work) copier.start(tiles[0], 0);
  Keys<T> keys(p, sequence, first_key);
  if (!has_work) return keys.store(p, grad, sequence);
  keys.share(shared.keys);
  copier.finish(tiles[0]);
  __syncthreads();
  const KeyChannels<T> channels(shared.keys);
  __syncthreads();
  keys.clear_missing(shared.scores[0]);
  keys.clear_missing(shared.scores[1]);
  __syncthreads();  // The first tile reads them in vain, which a race checker would still report.

  const auto finish = [&](const Piece<T>& piece, int tile) {
    if constexpr (kAdds) {
      add_coalesced(piece.in_memory(grad, sequence, tile), threadIdx.x % 8, piece.sums);
    } else {
      piece.store(p, grad, sequence, tile);
    }
  };
  int tile = 0;
  DP_KEEP_LOOP
  do {
    const int turn = tile % 2;
    copier.start(tiles[1 - turn], tile + 1);
    // Before the first tile this is meaningless, but a branch would keep the products apart.
    const Piece<T> piece = channels.times(shared.scores[1 - turn]);
    keys.take(tiles[turn], 0, shared.scores[turn]);
    keys.take(tiles[turn], 1, shared.scores[turn]);
    if (tile > 0) finish(piece, tile - 1);
    copier.finish(tiles[1 - turn]);
    __syncthreads();
  } while (++tile * kTileQueries < sequence.queries);
  finish(channels.times(shared.scores[(tile - 1) % 2]), tile - 1);
  keys.store(p, grad, sequence);
}

// Rounds the `query_sums` into the queries' gradient. A thread block takes one tile.
template <typename T>
__global__ void __launch_bounds__(kBackwardThreads)
    round_queries_kernel(Problem p, Gradients grad) {
  const Sequence sequence(p, blockIdx.x / grad.tiles);
  const int tile = blockIdx.x % grad.tiles;
  const float* sums = Piece<T>::in_memory(grad, sequence, tile);
  Piece<T> piece;
  DP_UNROLL
  for (int k = 0; k < 4; ++k) piece.sums[k] = sums[coalesced_place(threadIdx.x % 8, k)];
  piece.store(p, grad, sequence, tile);
}

}  // namespace dp::attention::gpu
