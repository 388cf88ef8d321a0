// The kernel for the gradient of `value`.
//
// Each pixel of a sample is a tap, which adds a multiple of its query's gradient to one row. Atomic
// additions to the device's memory would limit the speed, and a tile's taps mostly share their
// rows. So a thread block sorts its taps by row, and adds each run of equal rows once.
#pragma once

#include "common/sums.cuh"
#include "deformable/tile.cuh"

namespace dp::deformable::gpu {

// The taps of one sample for each thread of a block, in shared memory.
template <typename Real>
struct Taps {
  static constexpr int kCount = 4 * kThreads<Real>, kPerGroup = 4 * kGroupSize;
  static constexpr int kWindowColumns = 24;

  // A group reads kPerGroup consecutive taps, four at a time, from its own column.
  Four<int> rows[kGroupSize][kQueries<Real>];
  Four<Real> scales[kGroupSize][kQueries<Real>];
  Four<uint8_t> queries[kGroupSize][kQueries<Real>];
  int buckets[kCount];  // how many taps each has, and later where they start
  int count;

  DP_INLINE void put(unsigned i, int row, Real scale) {
    const unsigned step = i % kPerGroup / 4, group = i / kPerGroup;
    rows[step][group].of[i % 4] = row, scales[step][group].of[i % 4] = scale;
    queries[step][group].of[i % 4] = group_index();
  }

  // The order within a bucket depends on timing, so deterministic sums take the taps unsorted.
  DP_INLINE void list(const Sample<Real>& own) {
    DP_UNROLL
    for (int k = 0; k < 4; ++k) put(4 * threadIdx.x + k, own.row(k), own.scale(k));
    if (threadIdx.x == 0) count = kCount;
  }

  // A counting sort by the pixel's position in a window that wraps around, of which neighbouring
  // levels have their own. Rows that share a bucket only make the runs shorter.
  DP_INLINE void sort(const Sample<Real>& own, int level) {
    const auto bucket = [&](int k) -> int& {
      const unsigned position = (own.y.low + k / 2) * kWindowColumns + own.x.low + k % 2;
      return buckets[position % (kCount / 2) + level % 2 * (kCount / 2)];
    };
    int* const mine = buckets + threadIdx.x;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) mine[k * kThreads<Real>] = 0;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();

    int ranks[4];
    DP_UNROLL
    for (int k = 0; k < 4; ++k) ranks[k] = own.row(k) < 0 ? 0 : atomicAdd(&bucket(k), 1);
    __syncthreads();

    int sizes[4], total = 0;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) total += sizes[k] = mine[k * kThreads<Real>];
    int start = atomicAdd(&count, total);
    DP_UNROLL
    for (int k = 0; k < 4; ++k) mine[k * kThreads<Real>] = start, start += sizes[k];
    __syncthreads();

    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (own.row(k) >= 0) put(bucket(k) + ranks[k], own.row(k), own.scale(k));
    }
    if (int(threadIdx.x) < (-count & 3)) put(count + threadIdx.x, -1, 0);  // fills the last four
  }
};

template <bool kRepeatable, typename Stored, typename Real = Widened<Stored>>
__global__ void __launch_bounds__(kThreads<Real>, 4)
    value_gradient_kernel(TiledProblem p, Sums<Real> grad_value) {
  constexpr int kWidth = kGroupSize * kRowUnit;
  __shared__ Taps<Real> taps;
  __shared__ Unit<Real> grads[kQueries<Real>][kGroupSize];
  for (int64_t block = blockIdx.x; block < p.blocks; block += gridDim.x) {
    const Place<Stored> place(p, block);
    for (int chunk = 0; chunk < p.points; chunk += kGroupSize) {
      const Sample<Real> own = place.sample(chunk + group_rank());
      kRepeatable ? taps.list(own) : taps.sort(own, (chunk + group_rank()) / p.points_per_level);
      each_block<Real, 1>(p.channels, [&](auto zeros, int64_t first, int count) {
        // A thread's channels are those that it adds, which need not be neighbours.
        DP_UNROLL
        for (int c = 0; c < kRowUnit; ++c) {
          const int channel =
              kRepeatable ? group_rank() * kRowUnit + c : coalesced_place<Real>(group_rank(), c);
          const bool exists = place.has_query() && channel < count;
          grads[group_index()][group_rank()].values[c] =
              exists ? Real(place.result()[first + channel]) : 0;
        }
        __syncthreads();
        auto sum = zeros;
        int row = -1;
        const int64_t offset = place.value_offset + first;
        const auto add_run = [&](bool has_ended) {
          if (!(has_ended & (row >= 0))) return;
          if constexpr (kRepeatable) {
            grad_value.add_repeatably(offset + row * p.channels, sum, count);
          } else {
            Real* totals = advanced(grad_value.data + offset, row, p.channels * sizeof(Real));
            add_coalesced(totals, group_rank(), sum.part[0], count);
          }
        };
        const int left = lesser(taps.count - group_index() * taps.kPerGroup, taps.kPerGroup);
        for (int step = 0; 4 * step < left; ++step) {
          const Four<int> rows = taps.rows[step][group_index()];
          const Four<Real> scales = taps.scales[step][group_index()];
          const Four<uint8_t> queries = taps.queries[step][group_index()];
          DP_UNROLL
          for (int k = 0; k < 4; ++k) {
            const auto grad = zeros.load(grads[queries.of[k]]->values, kWidth);
            add_run(rows.of[k] != row);
            if (rows.of[k] != row) sum = zeros;
            sum = sum + grad * scales.of[k], row = rows.of[k];
          }
        }
        add_run(true);
        __syncthreads();
      });
    }
  }
}

}  // namespace dp::deformable::gpu
