// Suppression on the GPU, 2,048 ranks at a time, with no word to the host.
//
// For each chunk, one kernel compares its boxes with those kept before and with each other, and a
// second decides among them. A chunk's mask takes 256 bytes a box however many boxes there are.
#include "boxes/nms_binding.h"
#include "boxes/tile.cuh"

namespace dp::boxes {
namespace {

constexpr int kChunk = 2048;

struct Chunk {
  int64_t start;     // its first rank
  int size, stride;  // `stride` is the largest chunk's size
  unsigned* mask;    // [batch, stride / 32, stride]: bit i of [w, j] if 32 w + i would suppress j
  unsigned* struck;  // [batch, count] by rank: set if a box of an earlier chunk suppresses it

  DP_HD unsigned* word(int64_t b, int w, int j) const {
    return mask + (b * ceil_div(stride, kWarp) + w) * stride + j;
  }

  template <typename Rule>
  DP_HD int64_t kept_before(const Suppression<Rule>& job, int64_t b) const {
    return start ? job.kept_counts[b] : 0;
  }

  // Bands of rows: the chunk's own, then as many as the boxes kept before it could fill.
  DP_HD int64_t own_bands() const { return ceil_div(size, kRows); }
  DP_HD int64_t bands(int64_t max_keep) const {
    return own_bands() + ceil_div(lesser(start, max_keep), kRows);
  }
};

// Sets `clashes`, and returns whether that is certain. float32 decides unless it is too close to
// call, so its rounding changes no choice.
template <typename T>
__device__ bool judge(const ByOverlap<T>& rule, const Entry<T>& a, const Entry<T>& b,
                      bool& clashes) {
  T estimate;
  const bool precise = estimate_iou(a, b, estimate);
  clashes = estimate > rule.threshold;
  return sizeof(T) == 8 || (precise && fabs(estimate - rule.threshold) > 2 * kFloatError);
}

template <typename T>
__device__ bool judge(const ByCenter<T>& rule, const Entry<T>& a, const Entry<T>& b,
                      bool& clashes) {
  clashes = rule.compare(a.box, b.box);
  return true;
}

// With three blocks to a multiprocessor, a rule that may use float64 would spill registers.
template <typename Rule>
__global__ void __launch_bounds__(kBlock, std::is_same_v<Rule, ByCenter<float>> ? 3 : 2)
    compare_kernel(Suppression<Rule> job, Chunk chunk) {
  using T = typename Rule::Stored;
  __shared__ Entry<T> rows[kRows], columns[kBlock];
  __shared__ const T *row_records[kRows], *column_records[kBlock];
  __shared__ int64_t row_labels[kRows];
  __shared__ unsigned bits[kRows / kWarp][kBlock];
  const int64_t across = ceil_div(chunk.size, kBlock), down = chunk.bands(job.max_keep);
  const int t = threadIdx.x;

  for (int64_t tile = blockIdx.x; tile < job.batch * down * across; tile += gridDim.x) {
    const int64_t band = tile / across % down, b = tile / across / down;
    const int64_t kept = chunk.kept_before(job, b);
    const bool own = band < chunk.own_bands();
    const int64_t top = (own ? band : band - chunk.own_bands()) * kRows;
    const int left = tile % across * kBlock, j = left + t;
    const int height = clamp<int64_t>((own ? chunk.size : kept) - top, 0, kRows);
    if (kept >= job.max_keep || height == 0 || (own && top >= left + kBlock)) continue;

    const auto load = [&](int64_t index) {
      return Entry<T>::of(job.rule.template load<T>(job.record(b, index)));
    };
    if (t < height) {
      const int64_t i =
          own ? job.ranked(b, chunk.start + top + t) : job.kept[b * job.max_keep + top + t];
      rows[t] = load(i);
      row_records[t] = job.record(b, i);
      row_labels[t] = job.label(b, i);
    } else if (t < kRows) {
      rows[t] = Entry<T>::empty();
      row_labels[t] = 0;
    }
    Disc<T> disc = Solid<T>::empty().disc;
    int64_t label = 0;
    if (j < chunk.size) {
      const int64_t i = job.ranked(b, chunk.start + j);
      columns[t] = load(i);
      column_records[t] = job.record(b, i);
      disc = columns[t].box.disc;
      label = job.label(b, i);
    }
    bits[0][t] = bits[1][t] = 0;
    __syncthreads();

    const int outranking = own ? clamp(j - int(top), 0, height) : height;
    uint64_t near = outranking ? ~uint64_t(0) >> (kRows - outranking) : 0;
    near &= row_bits([&](int row) { return disc.meets(rows[row].box.disc); });
    if (job.labels) near &= row_bits([&](int row) { return row_labels[row] == label; });
    const auto mark = [&](int row, int column) {
      atomicOr(&bits[row / kWarp][column], 1u << row % kWarp);
    };
    const uint64_t unsure = attempt_pairs(near, [&](int row, int column) {
      bool clashes;
      const bool certain = judge(job.rule, rows[row], columns[column], clashes);
      if (certain && clashes) mark(row, column);
      return certain;
    });
    if constexpr (std::is_same_v<Rule, ByOverlap<float>>) {
      visit_pairs(unsure, [&](int row, int column) {
        const T exact = exact_iou(row_records[row], column_records[column], job.rule.in_3d);
        if (job.rule.clashes(exact)) mark(row, column);
      });
    }
    __syncthreads();

    if (j >= chunk.size) continue;
    if (own) {
      for (int w = 0; w * kWarp < height; ++w) *chunk.word(b, top / kWarp + w, j) = bits[w][t];
    } else if (bits[0][t] | bits[1][t]) {
      atomicOr(&chunk.struck[b * job.count + chunk.start + j], 1u);
    }
  }
}

// A block per sample and a thread per box. The loads do not wait for the decisions, so the
// sequential part is one ballot loop and one barrier for every 32 boxes.
template <typename Rule>
__global__ void __launch_bounds__(kBlock) decide_kernel(Suppression<Rule> job, Chunk chunk) {
  constexpr int kWarps = kBlock / kWarp;
  __shared__ unsigned alive[kChunk / kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;

  for (int64_t b = blockIdx.x; b < job.batch; b += gridDim.x) {
    int64_t* kept = job.kept + b * job.max_keep;
    int64_t total = chunk.kept_before(job, b);
    for (int first = 0; first < chunk.size && total < job.max_keep; first += kBlock) {
      const int j = first + threadIdx.x, done = first / kWarp;
      unsigned struck = 1, threats[kWarps] = {};
      int64_t index = 0;
      if (j < chunk.size) {
        index = job.ranked(b, chunk.start + j);
        struck = chunk.start ? chunk.struck[b * job.count + chunk.start + j] : 0;
        for (int w = 0; w < done; w += kWarps) {
          DP_UNROLL
          for (int k = 0; k < kWarps; ++k) struck |= *chunk.word(b, w + k, j) & alive[w + k];
        }
        DP_UNROLL
        for (int k = 0; k < kWarps; ++k) threats[k] = k <= warp ? *chunk.word(b, done + k, j) : 0;
      }

      DP_UNROLL
      for (int k = 0; k < kWarps; ++k) {
        if (warp == k) {
          // A box depends only on earlier ones, so the greedy result is the one fixed point.
          unsigned living = __ballot_sync(kAllLanes, !struck), before;
          do {
            before = living;
            living = __ballot_sync(kAllLanes, !struck && !(threats[k] & before));
          } while (living != before);
          if (lane == 0) alive[done + k] = living;
          const int64_t slot = total + __popc(living & lanes_below(lane));
          if (living >> lane & 1 && slot < job.max_keep) kept[slot] = index;
        }
        __syncthreads();
        struck |= threats[k] & alive[done + k];
        total += __popc(alive[done + k]);
      }
    }

    total = lesser(total, job.max_keep);
    if (chunk.start + chunk.size == job.count) {
      for (int64_t slot = total + threadIdx.x; slot < job.max_keep; slot += kBlock) kept[slot] = -1;
    }
    __syncthreads();
    if (threadIdx.x == 0) job.kept_counts[b] = total;
  }
}

struct NmsKernels : Cuda {
  using Cuda::Cuda;

  template <typename Rule>
  void suppress(const Suppression<Rule>& job, const Tensor& peer) const {
    const int stride = lesser<int64_t>(job.count, kChunk);
    const Tensor mask = workspace<unsigned>(job.batch * ceil_div(stride, kWarp) * stride);
    std::optional<Tensor> struck;
    if (job.count > kChunk) struck = zeros(peer, {job.batch, job.count}, ScalarType::Int);

    Chunk chunk{0, 0, stride, out<unsigned>(mask), struck ? out<unsigned>(*struck) : nullptr};
    do {  // at least once, to pad the output
      chunk.size = lesser<int64_t>(job.count - chunk.start, kChunk);
      const int64_t tiles = job.batch * chunk.bands(job.max_keep) * ceil_div(chunk.size, kBlock);
      launch(compare_kernel<Rule>, tiles, job, chunk);
      launch(decide_kernel<Rule>, job.batch, job, chunk);
      chunk.start += kChunk;
    } while (chunk.start < job.count);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) { register_nms<NmsKernels>(m); }

}  // namespace dp::boxes
