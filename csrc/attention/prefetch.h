// Prefetches the tokens that attention will need next, a few at a time between its products' tiles.
//
// A window's tokens are scattered through memory, where the processor's own prefetcher misses them.
#pragma once

#include "attention/problem.h"

namespace dp::attention {

class Prefetcher {
 public:
  explicit Prefetcher(const Problem& p)
      : value_bytes_(p.value_bytes), token_bytes_(p.head_dim * p.value_bytes) {}

  void clear() { next_ = end_ = 0; }

  // Queues `count` tokens from `first` on, unless their channels are not adjacent in memory.
  void add(const Operand& operand, const Sequence& sequence, int64_t first, int64_t count) {
    if (operand.per_channel != 1) return;
    TokenCursor cursor(operand, sequence, first);
    const char* data = static_cast<const char*>(operand.data);
    const int64_t end = lesser(end_ + count, kCapacity), bytes = value_bytes_;
    for (int64_t i = end_; i < end; ++i) tokens_[i] = data + cursor.next() * bytes;
    end_ = greater(end_, end);
  }

  // Queues a range of memory, in pieces of the size of a token.
  void add_bytes(const char* first, int64_t bytes) {
    for (int64_t i = 0; i < bytes && end_ < kCapacity; i += token_bytes_)
      tokens_[end_++] = first + i;
  }

  // Starts to load the next `count` queued tokens into the L2 cache.
  [[gnu::always_inline]] void issue(int64_t count) {
    for (const int64_t end = lesser(next_ + count, end_); next_ < end; ++next_) {
      for (int64_t i = 0; i < token_bytes_; i += 64) __builtin_prefetch(tokens_[next_] + i, 0, 2);
    }
  }

 private:
  static constexpr int64_t kCapacity = 8 * kQueryBlock;

  const int64_t value_bytes_, token_bytes_;
  int64_t next_ = 0, end_ = 0;
  const char* tokens_[kCapacity];
};

}  // namespace dp::attention
