// Lets a test run one of the emulated instructions on a warp's registers.
#pragma once

#include "common/ptx.cuh"

enum Instruction { kMma, kMmaOf8, kLoadMatrices, kLoadTransposed, kTranspose };

struct Registers {
  uint4 a;  // a first factor or a row of a matrix, and afterwards the words that were moved
  uint32_t b[4];
  float sums[4];
};

inline void run_on_lane(int instruction, Registers* lanes) {
  using T = torch::headeronly::Half;
  Registers& own = lanes[threadIdx.x];
  if (instruction == kMma) dp::ptx::mma<T>(own.sums, own.a, own.b[0], own.b[1]);
  if (instruction == kMmaOf8) dp::ptx::mma_of_8<T>(own.sums, own.a.x, own.a.y, own.b[0]);
  if (instruction == kLoadMatrices) own.a = dp::ptx::load_matrices<false>(&own.a);
  if (instruction == kLoadTransposed) own.a = dp::ptx::load_matrices<true>(&own.a);
  if (instruction == kTranspose) own.a.x = dp::ptx::transposed(own.a.x);
}

extern "C" [[gnu::visibility("default")]] void run_on_warp(int instruction, Registers* lanes) {
  void* arguments[] = {&instruction, &lanes};
  cudaLaunchKernel<void>(run_on_lane, 1, 32, arguments, 0, nullptr);
}
