// What the bindings share: checks, allocation and dtype dispatch over the libtorch stable ABI.
//
// The Python wrappers report users' mistakes. The checks here only ensure that a direct call
// through torch.ops cannot read or write outside its tensors.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "common/geometry.h"

namespace dp {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

inline bool has_sizes(const Tensor& t, const Sizes& sizes) {
  const auto actual = t.sizes();
  return std::equal(sizes.begin(), sizes.end(), actual.begin(), actual.end());
}

// Requires `t` to be contiguous, of these sizes and dtype, and on the device of `peer`.
inline void expect(const Tensor& t, const char* name, const Sizes& sizes, ScalarType dtype,
                   const Tensor& peer) {
  STD_TORCH_CHECK(has_sizes(t, sizes), name, " has the wrong shape");
  STD_TORCH_CHECK(t.scalar_type() == dtype, name, " has the wrong dtype");
  STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
  STD_TORCH_CHECK(t.device() == peer.device(), name, " is on the wrong device");
}

// These allocate on the device of `peer`.
inline Tensor empty(const Tensor& peer, const Sizes& sizes, ScalarType dtype) {
  return torch::stable::new_empty(peer, sizes, dtype);
}

inline Tensor zeros(const Tensor& peer, const Sizes& sizes, ScalarType dtype) {
  return torch::stable::new_zeros(peer, sizes, dtype);
}

// A tensor's data, for reading (`in`) and for writing (`out`).
template <typename T>
const T* in(const Tensor& t) {
  return static_cast<const T*>(t.const_data_ptr());
}

template <typename T>
T* out(const Tensor& t) {
  return static_cast<T*>(t.mutable_data_ptr());
}

// Calls `body` with a float if `t` is float32, and with a double if it is float64.
template <typename Body>
void dispatch_real(const Tensor& t, const Body& body) {
  if (t.scalar_type() == ScalarType::Float) return body(float{});
  STD_TORCH_CHECK(t.scalar_type() == ScalarType::Double, "expected float32 or float64");
  body(double{});
}

// Calls `body` with a value of this floating dtype.
template <typename Body>
void dispatch_floating(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Float) return body(float{});
  if (dtype == ScalarType::Double) return body(double{});
  if (dtype == ScalarType::Half) return body(torch::headeronly::Half{});
  STD_TORCH_CHECK(dtype == ScalarType::BFloat16, "expected a floating dtype");
  body(torch::headeronly::BFloat16{});
}

// Calls `body` with a value of this 16-bit dtype.
template <typename Body>
void dispatch_16_bit(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Half) return body(torch::headeronly::Half{});
  STD_TORCH_CHECK(dtype == ScalarType::BFloat16, "expected float16 or bfloat16");
  body(torch::headeronly::BFloat16{});
}

// Converts each record of `width` numbers in `t` to an `Out`. Returns a byte tensor that holds
// them.
template <typename Out, typename In, typename Backend>
Tensor unpack(const Backend& backend, const Tensor& t, int64_t width) {
  const int64_t count = t.numel() / width;
  Tensor records = empty(t, {count * int64_t(sizeof(Out))}, ScalarType::Byte);
  backend.each(count, 1024, Unpack<In, Out>{in<In>(t), width, out<Out>(records)});
  return records;
}

}  // namespace dp
