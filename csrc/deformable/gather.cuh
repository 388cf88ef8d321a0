// The kernels that read `value`: the forward, and the gradients of the locations and the weights.
#pragma once

#include "deformable/tile.cuh"

namespace dp::deformable::gpu {

// What each thread found of its sample, for the rest of its group to read. The spare column puts a
// group's threads on different banks.
template <typename T, typename Real>
using Board = Four<T>[kGroupSize][kQueries<Real> + 1];

template <typename T, typename Real, typename Of>
DP_INLINE void post(Board<T, Real>& board, const Of& of) {
  board[group_rank()][group_index()] = {{of(0), of(1), of(2), of(3)}};
}

template <typename Stored, typename Real = Widened<Stored>>
__global__ void __launch_bounds__(kThreads<Real>, 4) forward_kernel(TiledProblem p) {
  __shared__ Board<int, Real> rows;
  __shared__ Board<Real, Real> scales;
  for (int64_t block = blockIdx.x; block < p.blocks; block += gridDim.x) {
    const Place<Stored> place(p, block);
    each_block<Real, 1>(p.channels, [&](auto sum, int64_t first, int count) {
      const Rows<const Stored> value = place.value(first, count);
      for (int chunk = 0; chunk < p.points; chunk += kGroupSize) {
        const Sample<Real> own = place.sample(chunk + group_rank());
        __syncwarp();
        post<int, Real>(rows, [&](int k) { return own.row(k); });
        post<Real, Real>(scales, [&](int k) { return own.scale(k); });
        __syncwarp();
        for (int pair = 0; pair < lesser(p.points - chunk, kGroupSize); pair += 2) {
          DP_UNROLL
          for (int i = pair; i < pair + 2; ++i) {
            const Four<int> row = rows[i][group_index()];
            const Four<Real> scale = scales[i][group_index()];
            DP_UNROLL
            for (int k = 0; k < 4; ++k) {
              sum = sum + value.template load<Real>(row.of[k]) * scale.of[k];
            }
          }
        }
      }
      if (place.has_query()) sum.store(place.result() + first, count);
    });
  }
}

// Sums the threads' parts of the dots of kCount samples from `first` on. Each exchange halves the
// sums that a thread keeps, until it has those of the sample that its rank names.
template <int kCount, typename Real, typename Parts>
DP_INLINE Four<Real> transposed_sums(int first, int end, const Parts& parts_of) {
  if constexpr (kCount == 1) {
    return parts_of(first);
  } else {
    constexpr int kHalf = kCount / 2;
    const bool is_higher = group_rank() & kHalf;
    Four<Real> low = transposed_sums<kHalf, Real>(first, end, parts_of), high = {};
    if (kHalf == 1 || first + kHalf < end) {
      high = transposed_sums<kHalf, Real>(first + kHalf, end, parts_of);
    }
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Real a = low.of[k], b = high.of[k];
      low.of[k] = (is_higher ? b : a) + __shfl_xor_sync(kAllLanes, is_higher ? a : b, kHalf);
    }
    return low;
  }
}

template <typename Stored, typename Real = Widened<Stored>>
__global__ void __launch_bounds__(kThreads<Real>, 3) sample_gradients_kernel(TiledProblem p) {
  __shared__ Board<int, Real> rows;
  for (int64_t block = blockIdx.x; block < p.blocks; block += gridDim.x) {
    const Place<Stored> place(p, block);
    for (int chunk = 0; chunk < p.points; chunk += kGroupSize) {
      const int own = chunk + group_rank();
      __syncwarp();
      post<int, Real>(rows, [sample = place.sample(own)](int k) { return sample.row(k); });
      __syncwarp();
      Real dots[4] = {};
      each_block<Real, 1>(p.channels, [&](auto zeros, int64_t first, int count) {
        const Rows<const Stored> value = place.value(first, count);
        const auto grad = zeros.load_if(place.has_query(), place.result() + first, count);
        const Four<Real> sums = transposed_sums<kGroupSize, Real>(0, p.points - chunk, [&](int i) {
          const Four<int> row = rows[i][group_index()];
          Four<Real> parts;
          DP_UNROLL
          for (int k = 0; k < 4; ++k) {
            parts.of[k] = grad.products(value.template load<Real>(row.of[k]));
          }
          return parts;
        });
        DP_UNROLL
        for (int k = 0; k < 4; ++k) dots[k] += sums.of[k];
      });
      if (!place.has_sample(own)) continue;
      const Sample<Real> sample = place.sample(own);  // again, since keeping it would spill
      const int64_t at = place.sample_index(own);
      write_gradients(dots, sample.x.above, sample.y.above, sample.weight, sample.height,
                      sample.width, static_cast<Real*>(p.grad_locations) + 2 * at,
                      static_cast<Real*>(p.grad_weights) + at);
    }
  }
}

}  // namespace dp::deformable::gpu
