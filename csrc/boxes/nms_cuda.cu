// NMS on the GPU, without any synchronisation with the host.
//
// The boxes are taken by descending score, in chunks of 2,048. For each chunk, compare_kernel
// compares its boxes with each other and with those kept from earlier chunks, and decide_kernel
// then chooses which to keep. The overlap bitmask covers one chunk, so its size does not grow with
// the number of boxes.
#include "boxes/nms_binding.h"
#include "boxes/tile.cuh"
#include "common/strided.h"

namespace dp::boxes {
namespace {

constexpr int kChunk = 2048;

struct Chunk {
  int64_t start;     // the rank of its first box
  int size, stride;  // `stride` is the largest chunk's size
  unsigned* mask;    // [batch, stride / 32, stride]: bit i of [w, j] if 32 w + i would suppress j
  unsigned* suppressed;  // [batch, count] by rank: set if a box of an earlier chunk suppresses it

  DP_HD unsigned* word(int64_t b, int w, int j) const {
    return mask + (b * ceil_div(stride, kWarp) + w) * stride + j;
  }

  template <typename Rule>
  DP_HD int64_t kept_before(const NmsProblem<Rule>& problem, int64_t b) const {
    return start ? problem.kept_counts[b] : 0;
  }

  // A band is kRows rows of the comparison. The first bands hold the chunk's own boxes. The others
  // hold the boxes kept from earlier chunks, and there are enough for the most there can be.
  DP_HD int64_t own_bands() const { return ceil_div(size, kRows); }
  DP_HD int64_t bands(int64_t max_keep) const {
    return own_bands() + ceil_div(lesser(start, max_keep), kRows);
  }
};

// Sets `result` to whether a suppresses b, and returns whether that is certain. It is uncertain
// when a float32 IoU is too close to the threshold, and the caller then repeats it in float64.
template <typename T>
__device__ bool try_suppresses(const IouRule<T>& rule, const TileBox<T>& a, const TileBox<T>& b,
                               bool& result) {
  T estimate;
  const bool precise = estimate_iou(a, b, estimate);
  result = estimate > rule.threshold;
  return sizeof(T) == 8 || (precise && fabs(estimate - rule.threshold) > 2 * kFloatError);
}

template <typename T, typename Region>
__device__ bool try_suppresses(const CenterRule<T, Region>& rule, const TileBox<T>& a,
                               const TileBox<T>& b, bool& result) {
  result = rule.compare(a.box, b.box);
  return true;
}

// With three blocks to a multiprocessor, it would spill registers.
template <typename Rule>
__global__ void __launch_bounds__(kBlock, 2) compare_kernel(NmsProblem<Rule> problem, Chunk chunk) {
  using T = typename Rule::Stored;
  __shared__ TileBox<T> rows[kRows], columns[kBlock];
  __shared__ const T *row_records[kRows], *column_records[kBlock];
  __shared__ int64_t row_labels[kRows];
  __shared__ Rule row_rules[kRows];
  __shared__ unsigned bits[kRows / kWarp][kBlock];
  const int64_t across = ceil_div(chunk.size, kBlock), down = chunk.bands(problem.max_keep);
  const int t = threadIdx.x;

  for (int64_t tile = blockIdx.x; tile < problem.batch * down * across; tile += gridDim.x) {
    const int64_t band = tile / across % down, b = tile / across / down;
    const int64_t kept = chunk.kept_before(problem, b);
    const bool own = band < chunk.own_bands();
    const int64_t top = (own ? band : band - chunk.own_bands()) * kRows;
    const int left = tile % across * kBlock, j = left + t;
    const int height = clamp<int64_t>((own ? chunk.size : kept) - top, 0, kRows);
    if (kept >= problem.max_keep || height == 0 || (own && top >= left + kBlock)) continue;

    const auto load = [&](int64_t index) {
      const Rule rule = problem.rule_for(problem.label(b, index));
      return TileBox<T>::of(rule.template load<T>(problem.record(b, index)));
    };
    if (t < height) {
      const int64_t i = own ? problem.index_of_rank(b, chunk.start + top + t)
                            : problem.kept[b * problem.max_keep + top + t];
      rows[t] = load(i);
      row_rules[t] = problem.rule_for(problem.label(b, i));
      row_records[t] = problem.record(b, i);
      row_labels[t] = problem.label(b, i);
    } else if (t < kRows) {
      rows[t] = TileBox<T>::empty();
      row_labels[t] = 0;
    }
    Circle<T> circle = RotatedBox<T>::empty().circle;
    int64_t label = 0;
    if (j < chunk.size) {
      const int64_t i = problem.index_of_rank(b, chunk.start + j);
      columns[t] = load(i);
      column_records[t] = problem.record(b, i);
      circle = columns[t].box.circle;
      label = problem.label(b, i);
    }
    bits[0][t] = bits[1][t] = 0;
    __syncthreads();

    const int outranking = own ? clamp(j - int(top), 0, height) : height;
    uint64_t near = outranking ? ~uint64_t(0) >> (kRows - outranking) : 0;
    near &= row_bits([&](int row) { return circle.intersects(rows[row].box.circle); });
    if (problem.labels) near &= row_bits([&](int row) { return row_labels[row] == label; });
    const auto mark = [&](int row, int column) {
      atomicOr(&bits[row / kWarp][column], 1u << row % kWarp);
    };
    const uint64_t unsure = attempt_pairs(near, [&](int row, int column) {
      bool result;
      const bool certain = try_suppresses(row_rules[row], rows[row], columns[column], result);
      if (certain && result) mark(row, column);
      return certain;
    });
    if constexpr (std::is_same_v<Rule, IouRule<float>>) {
      visit_pairs(unsure, [&](int row, int column) {
        const T exact =
            overlap_in_float64<true>(row_records[row], column_records[column], problem.rule.in_3d);
        if (row_rules[row].suppresses(exact)) mark(row, column);
      });
    }
    __syncthreads();

    if (j >= chunk.size) continue;
    if (own) {
      for (int w = 0; w * kWarp < height; ++w) *chunk.word(b, top / kWarp + w, j) = bits[w][t];
    } else if (bits[0][t] | bits[1][t]) {
      atomicOr(&chunk.suppressed[b * problem.count + chunk.start + j], 1u);
    }
  }
}

// Runs the greedy selection over a chunk's bitmask, with a thread block per sample and a thread per
// box. The loads do not depend on the decisions, so the sequential part is only one ballot loop and
// one barrier for every 32 boxes.
template <typename Rule>
__global__ void __launch_bounds__(kBlock) decide_kernel(NmsProblem<Rule> problem, Chunk chunk) {
  constexpr int kWarps = kBlock / kWarp;
  __shared__ unsigned alive[kChunk / kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;

  for (int64_t b = blockIdx.x; b < problem.batch; b += gridDim.x) {
    int64_t* kept = problem.kept + b * problem.max_keep;
    int64_t total = chunk.kept_before(problem, b);
    for (int first = 0; first < chunk.size && total < problem.max_keep; first += kBlock) {
      const int j = first + threadIdx.x, done = first / kWarp;
      unsigned suppressed = 1, suppressors[kWarps] = {};
      int64_t index = 0;
      if (j < chunk.size) {
        index = problem.index_of_rank(b, chunk.start + j);
        suppressed = chunk.start ? chunk.suppressed[b * problem.count + chunk.start + j] : 0;
        for (int w = 0; w < done; w += kWarps) {
          DP_UNROLL
          for (int k = 0; k < kWarps; ++k) suppressed |= *chunk.word(b, w + k, j) & alive[w + k];
        }
        DP_UNROLL
        for (int k = 0; k < kWarps; ++k)
          suppressors[k] = k <= warp ? *chunk.word(b, done + k, j) : 0;
      }

      DP_UNROLL
      for (int k = 0; k < kWarps; ++k) {
        if (warp == k) {
          // A box depends only on earlier ones, so the greedy result is the one fixed point.
          unsigned living = __ballot_sync(kAllLanes, !suppressed), before;
          do {
            before = living;
            living = __ballot_sync(kAllLanes, !suppressed && !(suppressors[k] & before));
          } while (living != before);
          if (lane == 0) alive[done + k] = living;
          const int64_t slot = total + __popc(living & lanes_below(lane));
          if (living >> lane & 1 && slot < problem.max_keep) kept[slot] = index;
        }
        __syncthreads();
        suppressed |= suppressors[k] & alive[done + k];
        total += __popc(alive[done + k]);
      }
    }

    total = lesser(total, problem.max_keep);
    if (chunk.start + chunk.size == problem.count) {
      for (int64_t slot = total + threadIdx.x; slot < problem.max_keep; slot += kBlock)
        kept[slot] = -1;
    }
    __syncthreads();
    if (threadIdx.x == 0) problem.kept_counts[b] = total;
  }
}

// Work item: copies one rule to the device. The rules travel as the kernel's arguments, which
// neither waits for the device nor keeps a CUDA graph from replaying them.
template <typename Rule>
struct Upload {
  static constexpr int kCount = 128;
  Rule rules[kCount];
  Rule* to;

  DP_HD void operator()(int64_t i) const { to[i] = rules[i]; }
};

// Work item: sets the count of a sample to -1 if this label of it has no rule.
template <typename Rule>
struct CheckLabel {
  NmsProblem<Rule> problem;

  DP_HD void operator()(int64_t i) const {
    if (!problem.has_rule(problem.labels[i])) problem.kept_counts[i / problem.count] = -1;
  }
};

struct NmsKernels : Cuda {
  using Cuda::Cuda;

  Tensor descending_order(const Tensor& scores) const {
    using torch::stable::detail::from;
    StableIValue stack[] = {from(scores), from(true), from(int64_t(1)), from(true)};
    TORCH_ERROR_CODE_CHECK(
        torch_call_dispatcher("aten::argsort", "stable", stack, TORCH_ABI_VERSION));
    return contiguous_tensor(torch::stable::detail::to<Tensor>(stack[0]));
  }

  template <typename Rule>
  void suppress(NmsProblem<Rule> problem, const Tensor& peer) const {
    if (!problem.rules) return suppress_in_chunks(problem, peer);
    const Tensor rules = workspace<Rule>(problem.rule_count);
    for (int64_t first = 0; first < problem.rule_count; first += Upload<Rule>::kCount) {
      const int64_t count = lesser<int64_t>(problem.rule_count - first, Upload<Rule>::kCount);
      Upload<Rule> upload{{}, out<Rule>(rules) + first};
      std::copy_n(problem.rules + first, count, upload.rules);
      each(count, 0, upload);
    }
    problem.rules = in<Rule>(rules);
    suppress_in_chunks(problem, peer);
    each(problem.batch * problem.count, 0, CheckLabel<Rule>{problem});
  }

  template <typename Rule>
  void suppress_in_chunks(const NmsProblem<Rule>& problem, const Tensor& peer) const {
    const int stride = lesser<int64_t>(problem.count, kChunk);
    const Tensor mask = workspace<unsigned>(problem.batch * ceil_div(stride, kWarp) * stride);
    std::optional<Tensor> suppressed;
    if (problem.count > kChunk)
      suppressed = zeros(peer, {problem.batch, problem.count}, ScalarType::Int);

    Chunk chunk{0, 0, stride, out<unsigned>(mask),
                suppressed ? out<unsigned>(*suppressed) : nullptr};
    do {  // at least once, to pad the output
      chunk.size = lesser<int64_t>(problem.count - chunk.start, kChunk);
      const int64_t tiles =
          problem.batch * chunk.bands(problem.max_keep) * ceil_div(chunk.size, kBlock);
      launch(compare_kernel<Rule>, tiles, problem, chunk);
      launch(decide_kernel<Rule>, problem.batch, problem, chunk);
      chunk.start += kChunk;
    } while (chunk.start < problem.count);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) { register_nms<NmsKernels>(m); }

}  // namespace dp::boxes
