// Checks and describes the two sets of boxes that an overlap op compares.
#pragma once

#include "common/strided.h"

namespace dp::boxes {

// A pairwise problem: each of a sample's n boxes in `a` is compared with all its m boxes in `b`.
template <typename T>
struct Pairwise {
  const T *a, *b;
  int64_t batch, n, m;
};

// Checks that `t` is [..., N, width], and returns its sizes without the last axis.
inline Sizes box_sizes(const Tensor& t, const char* name, const Tensor& peer, int64_t width) {
  STD_TORCH_CHECK(t.dim() >= 2, name, " has the wrong shape");
  Sizes sizes = sizes_of(t);
  sizes.back() = width;
  expect(t, name, sizes, peer.scalar_type(), peer);
  sizes.pop_back();
  return sizes;
}

inline Sizes pairwise_sizes(const Tensor& a, const Tensor& b, int64_t width = 7) {
  Sizes sizes = box_sizes(a, "a", a, width);
  const Sizes other = box_sizes(b, "b", a, width);
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end() - 1, other.begin(), other.end() - 1),
                  "a and b must have the same leading sizes");
  sizes.push_back(other.back());
  return sizes;
}

inline Sizes aligned_sizes(const Tensor& a, const Tensor& b, int64_t width = 7) {
  const Sizes sizes = box_sizes(a, "a", a, width);
  STD_TORCH_CHECK(sizes == box_sizes(b, "b", a, width), "a and b must have the same shape");
  return sizes;
}

template <typename T>
Pairwise<T> pairwise(const Tensor& a, const Tensor& b, int64_t width = 7) {
  const int64_t n = a.size(a.dim() - 2), m = b.size(b.dim() - 2);
  return {in<T>(a), in<T>(b), n ? a.numel() / width / n : 0, n, m};
}

}  // namespace dp::boxes
