// Host-side support for the SIMD kernels: checking their arguments and allocating their memory.
#pragma once

#include <memory>
#include <new>

#include "common/cpu.h"

namespace dp::simd {

inline int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// Returns the dtype in which values of `dtype` are computed.
inline ScalarType widened(ScalarType dtype) {
  return dtype == ScalarType::Double ? dtype : ScalarType::Float;
}

// Allocates a dense CPU tensor whose axes lie in memory in `order`, from the outermost. Unlike
// `empty`, this bypasses the dispatcher.
inline Tensor empty_in_order(const Sizes& sizes, const Sizes& order, ScalarType dtype) {
  Sizes strides(sizes.size());
  int64_t step = 1;
  for (size_t i = order.size(); i-- > 0; step *= sizes[order[i]]) strides[order[i]] = step;
  const auto shim_dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                  shim_dtype, aoti_torch_device_type_cpu(), 0,
                                                  &handle));
  const Tensor result(handle);
  prefer_huge_pages(result);
  return result;
}

// Requires `t` to be a CPU tensor of these sizes and this dtype. It may have any strides.
inline void expect_strided(const Tensor& t, const char* name, const Sizes& sizes,
                           ScalarType dtype) {
  STD_TORCH_CHECK(has_sizes(t, sizes), name, " has the wrong shape");
  STD_TORCH_CHECK(t.scalar_type() == dtype, name, " has the wrong dtype");
  STD_TORCH_CHECK(t.is_cpu(), name, " is on the wrong device");
}

// Uninitialised scratch memory that starts on a cache line.
class Scratch {
 public:
  explicit Scratch(size_t bytes) : memory_(new char[bytes + kLine]) {}

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kLine));
  }

 private:
  static constexpr int64_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

// Returns how many threads to use for `work`, if a thread is only worth waking for `grain` of it.
inline int64_t threads_for(double work, double grain) {
  return work < 2 * grain ? 1 : lesser<double>(work / grain, torch::stable::get_num_threads());
}

}  // namespace dp::simd
