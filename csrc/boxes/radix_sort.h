// A stable radix sort of indices by unsigned keys, by which NMS on the CPU orders scores and
// labels.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

namespace dp::boxes {

// Writes to `order` the numbers below `count`, sorted by key_of(i), and equal keys by i. It
// gains nothing from vectors, so it is not inlined into code that is compiled for each of them.
template <typename KeyOf>
[[gnu::noinline]] void sort_indices(int64_t count, const KeyOf& key_of, int64_t* order) {
  using Key = decltype(key_of(0));
  std::iota(order, order + count, 0);
  if (count < 128) {
    return std::stable_sort(order, order + count,
                            [&](auto a, auto b) { return key_of(a) < key_of(b); });
  }
  const auto sort = [&](auto index) {
    struct Entry {
      Key key;
      decltype(index) at;
    };
    const std::unique_ptr<Entry[]> memory(new Entry[2 * count]);
    Entry *from = memory.get(), *to = from + count;
    Key varying = 0;  // the bits in which any keys differ
    for (int64_t i = 0; i < count; ++i) {
      from[i] = {key_of(i), decltype(index)(i)}, varying |= from[i].key ^ from[0].key;
    }
    const unsigned bits = count < 1 << 14 ? 9 : 11;
    for (unsigned shift = 0; shift < 8 * sizeof(Key); shift += bits) {
      const Key mask = varying >> shift & ((1 << bits) - 1);
      if (mask == 0) continue;
      std::vector<decltype(index)> next(mask + 2);
      for (int64_t i = 0; i < count; ++i) ++next[(from[i].key >> shift & mask) + 1];
      std::partial_sum(next.begin(), next.end(), next.begin());
      for (int64_t i = 0; i < count; ++i) to[next[from[i].key >> shift & mask]++] = from[i];
      std::swap(from, to);
    }
    for (int64_t i = 0; i < count; ++i) order[i] = from[i].at;
  };
  count <= UINT32_MAX ? sort(uint32_t{}) : sort(int64_t{});
}

// A key that falls as the score grows. NaN comes first, and the two zeros are equal.
template <typename T>
auto descending_key(T score) {
  using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  const T unsigned_zero = score + 0;
  Key bits;
  memcpy(&bits, &unsigned_zero, sizeof(bits));
  return score != score ? 0 : bits & kSign ? bits : Key(~bits ^ kSign);
}

}  // namespace dp::boxes
