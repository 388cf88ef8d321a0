// Describes one call of attention to the CPU kernels, for plain sequences and for windows alike.
//
// The tokens of every tensor form an image. A plain sequence is an image with a single row. With
// windows, each window of each head is a sequence of its own, whose tokens are in row-major order.
#pragma once

#include <atomic>
#include <limits>
#include <thread>

#include "simd/launch.h"

namespace dp::attention {

// A tensor's data and its strides, in elements.
struct Operand {
  void* data;
  int64_t per_sample, per_head, per_row, per_column, per_channel;
};

// The tokens that attend to each other within one head.
struct Sequence {
  int64_t sample, head;
  int64_t top, left, columns;  // The window's corner and width.
  int64_t queries, keys;
  int64_t valid_keys;  // The keys from this one on are ignored.
};

// Steps through the offsets of a sequence's tokens within an operand.
class TokenCursor {
 public:
  TokenCursor(const Operand& operand, const Sequence& s, int64_t first)
      : columns_(s.columns),
        column_(first % s.columns),
        per_column_(operand.per_column),
        wrap_(operand.per_row - s.columns * operand.per_column),
        offset_(s.sample * operand.per_sample + s.head * operand.per_head +
                (s.top + first / s.columns) * operand.per_row + (s.left + column_) * per_column_) {}

  // Returns the offset of the current token, and moves to the next.
  int64_t next() {
    const int64_t current = offset_;
    offset_ += per_column_;
    if (++column_ == columns_) column_ = 0, offset_ += wrap_;
    return current;
  }

 private:
  int64_t columns_, column_, per_column_, wrap_, offset_;
};

// A range of a sequence's tokens.
struct Block {
  int64_t first, count;
};

// One iteration of the kernels' inner loop.
struct Step {
  Block queries, keys;
  int64_t slot;            // The row at which the keys and values are packed.
  bool is_first, is_last;  // Whether these are the first or the last queries of the task.
};

// A mask of booleans, or of terms that are added to the scaled scores. Its strides are in elements,
// and are zero along the axes where it is broadcast.
struct Mask {
  bool exists = false;
  const char* data = nullptr;
  ScalarType dtype = ScalarType::Bool;
  int64_t value_bytes = 1;
  int64_t per_sample = 0, per_head = 0, per_query = 0, per_key = 0;

  bool is_additive() const { return dtype != ScalarType::Bool; }

  const char* entry(const Sequence& s, int64_t query, int64_t key) const {
    const int64_t corner = s.sample * per_sample + s.head * per_head;
    return data + (corner + query * per_query + key * per_key) * value_bytes;
  }
};

// The gradient of an additive mask, as a contiguous [samples, heads, rows, keys].
struct MaskGradient {
  void* data = nullptr;  // This is null if there is nothing to write.
  int64_t samples = 0, heads = 0, rows = 0;
  bool sums_queries = false;  // If so, a row is the sum over one block of queries.
  // If the gradient is a sum, it has the widened dtype, and this counts the sequences that have
  // added to each sample's and head's blocks of queries. Otherwise this is null.
  std::atomic<int64_t>* turns = nullptr;
};

struct Dropout {
  bool exists = false;
  uint64_t seed = 0;
  int32_t threshold = 0;  // A weight is kept if its draw is at least this.
  double gain = 1;        // The factor on the weights that are kept.
};

struct Problem {
  ScalarType dtype;
  int64_t value_bytes;
  int64_t batch, heads, head_dim;
  int64_t queries, keys;  // The most that any sequence has.
  double scale;           // This must be positive.

  std::vector<int64_t> key_lengths = {};  // One for each sample, or empty.
  int64_t window = 0;                     // This is 0 for plain sequences.
  int64_t height = 0, width = 0;          // The size of the image, if there are windows.

  Mask mask = {};
  MaskGradient grad_mask = {};
  Dropout dropout = {};

  // `lse` has one channel. It is log(sum of exp(scale * q.k)) / scale, so it is in the units of
  // q.k. With an additive mask it has two: the largest masked score, and the weight of that score.
  Operand q = {}, k = {}, v = {}, out = {}, lse = {};
  Operand grad_out = {}, grad_q = {}, grad_k = {}, grad_v = {};

  // The queries of each sequence are divided among this many tasks.
  int64_t splits = 1;
  // If a backward has several splits, each leaves its share of the gradients of the keys and values
  // here, as [sequences, splits, keys, 2, head_dim].
  void* partial_grads = nullptr;

  // Returns the scale in base 2. The limits keep both it and the lse, which is divided by it,
  // finite. An additive mask has already scaled the scores.
  template <typename T>
  T log2_scale() const {
    using Limits = std::numeric_limits<T>;
    if (mask.is_additive()) return M_LOG2E;
    return clamp<double>(scale * M_LOG2E, Limits::min() * 0x1p26, Limits::max());
  }

  int64_t sequences() const {
    return batch * heads * (window ? ceil_div(height, window) * ceil_div(width, window) : 1);
  }

  // The heads of one window have consecutive numbers, since they are close together in memory.
  Sequence sequence(int64_t number) const {
    const int64_t head = number % heads, rest = number / heads;
    if (!window) {
      const int64_t valid = key_lengths.empty() ? keys : key_lengths[rest];
      return {rest, head, 0, 0, queries + keys + 1, queries, keys, valid};
    }
    const int64_t across = ceil_div(width, window), down = ceil_div(height, window);
    const int64_t top = rest / across % down * window, left = rest % across * window;
    const int64_t columns = lesser(window, width - left);
    const int64_t tokens = lesser(window, height - top) * columns;
    return {rest / across / down, head, top, left, columns, tokens, tokens, tokens};
  }
};

// The kernels take up to this many queries at a time.
constexpr int64_t kQueryBlock = 96;
// A block of scores, of this many keys by kQueryBlock queries, stays in the L1 cache.
constexpr int64_t kKeyBlock = 64;

}  // namespace dp::attention
