// Takes the place of csrc/common/ptx.cuh, which says what each function does.
//
// tests/kernels/test_tensor_cores.py checks the layouts below against those of NVIDIA's CuTe.
#pragma once

#include "common/cuda.cuh"

namespace dp::ptx {

template <typename T>
uint32_t pack(float low, float high) {
  return T(low).x | uint32_t(T(high).x) << 16;
}

template <typename T>
float unpack(uint32_t word, int which) {
  return T(uint16_t(word >> 16 * which), T::from_bits());
}

// Returns the entry in a row and a column of the 8 x 8 matrix whose word in a lane is `word_of`.
template <typename Words>
uint32_t entry(const Words& word_of, int row, int column) {
  return word_of(4 * row + column / 2) >> column % 2 * 16 & 0xffff;
}

template <typename Words>
uint32_t transpose_of(const Words& word_of) {
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  return entry(word_of, 2 * t, g) | entry(word_of, 2 * t + 1, g) << 16;
}

inline uint32_t transposed(uint32_t word, int line = __builtin_LINE()) {
  return transpose_of(emulator::exchange(word, line));
}

template <typename T>
void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
  const auto words = emulator::exchange(std::array{a.x, a.y, a.z, a.w, b0, b1}, line);
  const auto value = [&](int word, int row, int column) {
    return unpack<T>(entry([&](int lane) { return words(lane)[word]; }, row, column), 0);
  };
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      sums[i] += value(i / 2 + k / 8 * 2, g, k % 8) * value(4 + k / 8, 2 * t + i % 2, k % 8);
    }
  }
}

template <typename T>
void mma_of_8(float (&sums)[4], uint32_t upper, uint32_t lower, uint32_t b,
              int line = __builtin_LINE()) {
  mma<T>(sums, {upper, lower, 0, 0}, b, 0, line);
}

template <bool kTransposed = false>
uint4 load_matrices(const uint4* row, int line = __builtin_LINE()) {
  const auto rows = emulator::exchange(std::bit_cast<std::array<uint32_t, 4>>(*row), line);
  const auto matrix = [&](int i) {
    const auto word_of = [&](int lane) { return rows(8 * i + lane / 4)[lane % 4]; };
    return kTransposed ? transpose_of(word_of) : word_of(threadIdx.x % 32);
  };
  return {matrix(0), matrix(1), matrix(2), matrix(3)};
}

// A copy spoils its target at once and arrives as late as it may, so a missing wait shows.
inline std::vector<std::pair<uint4*, uint4>> copies[emulator::kThreads];

inline void start_copy(uint4* to, const void* from, bool exists) {
  copies[threadIdx.x].emplace_back(to, exists ? __ldg(static_cast<const uint4*>(from)) : uint4{});
  *to = {~0u, ~0u, ~0u, ~0u};
}

inline void finish_copies() {
  for (const auto& [to, value] : copies[threadIdx.x]) *to = value;
  copies[threadIdx.x].clear();
}

inline int warp_min(int value, int line = __builtin_LINE()) {
  const auto values = emulator::exchange(value, line);
  for (int lane = 0; lane < 32; ++lane) value = std::min(value, values(lane));
  return value;
}

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }

}  // namespace dp::ptx
