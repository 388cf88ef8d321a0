// Allocates tensors in a given memory order, and copies tensors into the order that a kernel needs.
#pragma once

#include "common/tensor.h"

namespace dp {

inline int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// The type in which values of type `Stored` are computed.
template <typename Stored>
using Widened = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Returns the dtype in which values of `dtype` are computed.
inline ScalarType widened(ScalarType dtype) {
  return dtype == ScalarType::Double ? dtype : ScalarType::Float;
}

// Calls `body` with a value of the type in which `dtype` is computed.
template <typename Body>
void dispatch_widened(ScalarType dtype, const Body& body) {
  dtype == ScalarType::Double ? body(double{}) : body(float{});
}

inline Sizes sizes_of(const Tensor& t) {
  const auto sizes = t.sizes();
  return {sizes.begin(), sizes.end()};
}

// Returns a contiguous tensor with the sizes, the dtype and the device of `t`.
inline Tensor contiguous_like(const Tensor& t) { return empty(t, sizes_of(t), t.scalar_type()); }

// Requires `t` to be of these sizes and dtype, and on the device of `peer`. It may have any
// strides.
inline void expect_strided(const Tensor& t, const char* name, const Sizes& sizes, ScalarType dtype,
                           const Tensor& peer) {
  STD_TORCH_CHECK(has_sizes(t, sizes), name, " has the wrong shape");
  STD_TORCH_CHECK(t.scalar_type() == dtype, name, " has the wrong dtype");
  STD_TORCH_CHECK(t.device() == peer.device(), name, " is on the wrong device");
}

// Allocates a dense tensor whose axes lie in memory in `order`, from the outermost. It is on the
// device of `peer`, or on the CPU if that is null.
inline Tensor allocate(const Tensor* peer, const Sizes& sizes, const Sizes& order,
                       ScalarType dtype) {
  Sizes strides(sizes.size());
  int64_t step = 1;
  for (size_t i = order.size(); i-- > 0; step *= sizes[order[i]]) strides[order[i]] = step;
  const auto shim_dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  const bool is_cuda = peer && peer->is_cuda();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      sizes.size(), sizes.data(), strides.data(), shim_dtype,
      is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      is_cuda ? peer->get_device_index() : 0, &handle));
  return Tensor(handle);
}

// Whether `t` is dense, with its axes in memory in `order`.
inline bool is_in_order(const Tensor& t, const Sizes& order) {
  const auto sizes = t.sizes(), strides = t.strides();
  int64_t step = 1;
  for (size_t i = order.size(); i-- > 0; step *= sizes[order[i]]) {
    if (sizes[order[i]] != 1 && strides[order[i]] != step) return false;
  }
  return true;
}

inline Tensor contiguous_tensor(const Tensor& t) {
  return t.is_contiguous() ? t : torch::stable::contiguous(t);
}

// A tensor as a kernel reads or writes it: dense in `order`, with the innermost axis padded to a
// multiple of `unit` values, and at an address that suits loads of that many. `rows` is the given
// tensor itself if it is already like that.
struct Padded {
  Tensor given, rows;
  int64_t axis, width;
  bool is_copy;

  Padded(const Tensor& t, const Sizes& order, int64_t unit, ScalarType dtype)
      : given(t), rows(t), axis(order.back()), width(round_up(t.size(axis), unit)) {
    is_copy = width != t.size(axis) || dtype != t.scalar_type() || !is_in_order(t, order) ||
              (unit > 1 && uintptr_t(t.data_ptr()) % 16);
    if (!is_copy) return;
    Sizes sizes = sizes_of(t);
    sizes[axis] = width;
    rows = allocate(&t, sizes, order, dtype);
  }

  // Returns the rows of an input, whose padding is zeros.
  static Tensor input(const Tensor& t, const Sizes& order, int64_t unit) {
    return Padded(t, order, unit, t.scalar_type()).filled();
  }

  // Returns the rows, once they hold the given tensor's values.
  Tensor filled() {
    if (!is_copy) return rows;
    if (width != given.size(axis)) torch::stable::zero_(rows);
    Tensor values = unpadded();
    torch::stable::copy_(values, given);
    return rows;
  }

  // Call this once a kernel has written the rows of a result.
  void write_back() {
    if (is_copy) torch::stable::copy_(given, unpadded());
  }

 private:
  Tensor unpadded() { return torch::stable::narrow(rows, axis, 0, given.size(axis)); }
};

}  // namespace dp
