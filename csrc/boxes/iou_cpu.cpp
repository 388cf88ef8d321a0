// The IoU kernels for the CPU. They compute in float64, and compare several pairs of boxes with
// each vector instruction.
#include <memory>

#include "boxes/iou_binding.h"
#include "boxes/soa_block.h"
#include "common/cpu.h"

namespace dp::boxes {
namespace {

// The pairwise kernel works on tiles of kTileRows boxes of `a` by kTileBlocks blocks of `b`, so
// that those blocks stay in the first-level cache.
constexpr int64_t kTileRows = 32, kTileBlocks = 8;

struct CpuKernels : Cpu {
  using Cpu::Cpu;

  // Loads block k of one sample's boxes of `b`.
  template <typename T>
  static void load_block(const Pairwise<T>& problem, int64_t sample, int64_t k, bool in_3d,
                         SoaBlock& block) {
    const int64_t first = k * kSoaSize;
    block.load(problem.b + (sample * problem.m + first) * 7, problem.m - first, in_3d);
  }

  // Converts the boxes of `b` to SoA blocks. Each sample starts a new block.
  template <typename T>
  std::unique_ptr<SoaBlock[]> columns(const Pairwise<T>& problem, bool in_3d) const {
    const int64_t blocks = ceil_div(problem.m, kSoaSize);
    std::unique_ptr<SoaBlock[]> all(new SoaBlock[problem.batch * blocks]);
    each(problem.batch * blocks, 4, [=, all = all.get()](int64_t i) {
      load_block(problem, i / blocks, i % blocks, in_3d, all[i]);
    });
    return all;
  }

  template <bool kIsRatio, typename T>
  void pairwise(const Pairwise<T>& problem, bool in_3d, T* result) const {
    prefer_huge_pages(result, problem.batch * problem.n * problem.m * sizeof(T));
    const int64_t blocks = ceil_div(problem.m, kSoaSize), bands = ceil_div(problem.n, kTileRows);
    // If a whole sample is one tile, its work item converts its own boxes. Converting those of many
    // small samples in advance would take far more memory than the result does.
    const bool is_one_tile = bands == 1 && blocks <= kTileBlocks;
    const auto owner = is_one_tile ? nullptr : columns(problem, in_3d);
    each(problem.batch * bands, 1 + 8 / (1 + blocks), [=, all = owner.get()](int64_t item) {
      const int64_t batch = item / bands, top = batch * problem.n + item % bands * kTileRows;
      const int64_t rows = lesser(kTileRows, (batch + 1) * problem.n - top);
      RotatedBox64 band[kTileRows];
      for (int64_t r = 0; r < rows; ++r)
        band[r] = RotatedBox64::load(problem.a + (top + r) * 7, in_3d);
      SoaBlock own[kTileBlocks];
      for (int64_t k = 0; is_one_tile && k < blocks; ++k)
        load_block(problem, batch, k, in_3d, own[k]);
      const SoaBlock* sample = is_one_tile ? own : all + batch * blocks;

      for (int64_t left = 0; left < blocks; left += kTileBlocks) {
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t k = left; k < lesser(left + kTileBlocks, blocks); ++k) {
            write_block<kIsRatio>(band[r], sample[k], problem.m - k * kSoaSize,
                                  result + (top + r) * problem.m + k * kSoaSize);
          }
        }
      }
    });
  }

  // Writes the overlap of `a` with each of the block's first `count` boxes.
  template <bool kIsRatio, typename T>
  static void write_block(const RotatedBox64 a, const SoaBlock& block, int64_t count, T* result) {
    alignas(64) double values[kSoaSize];
    DP_VECTORISE
    for (int i = 0; i < kSoaSize; ++i) values[i] = 0;
    for (uint64_t near = block.near(a.circle); near;) {
      const int first = SoaBlock::take_group(near);
      DP_VECTORISE
      for (int i = 0; i < kLanes; ++i) values[first + i] = overlap<kIsRatio>(a, block[first + i]);
    }
    for (int i = 0; i < lesser<int64_t>(count, kSoaSize); ++i) result[i] = T(values[i]);
  }

  // Sets fields[f][i] to the derivative of the metric of a(i) and b[first + i] for field f of a(i).
  template <Metric kind, typename First, int count>
  static void differentiate(const First& a, const SoaBlock& b, int first,
                            double (&fields)[7][count]) {
    DP_VECTORISE
    for (int i = 0; i < count; ++i) {
      const ValueAndGradient<double> pair = compute_metric<kind>(a(i), b[first + i]);
      DP_UNROLL
      for (int f = 0; f < 7; ++f) fields[f][i] = pair.gradient[f];
    }
  }

  // Each lane keeps its own sums, so the result does not depend on the instruction set.
  template <Metric kind, typename T>
  void pairwise_backward(const Pairwise<T>& problem, const T* grad, T* grad_a) const {
    constexpr bool in_3d = is_3d(kind);
    const auto owner = columns(problem, in_3d);
    const int64_t blocks = ceil_div(problem.m, kSoaSize);
    each(problem.batch * problem.n, 1 + 64 / (1 + blocks), [=, all = owner.get()](int64_t row) {
      const RotatedBox64 a = RotatedBox64::load(problem.a + row * 7, in_3d);
      double sums[7][kLanes] = {};
      for (int64_t k = 0; k < blocks; ++k) {
        const SoaBlock& block = all[row / problem.n * blocks + k];
        const uint64_t wanted = block.near(a.circle);
        for (uint64_t near = wanted; near;) {
          const int first = SoaBlock::take_group(near);
          double weights[kLanes];
          for (int i = 0; i < kLanes; ++i) {
            weights[i] =
                wanted >> (first + i) & 1 ? grad[row * problem.m + k * kSoaSize + first + i] : 0;
          }
          double gradients[7][kLanes];
          differentiate<kind>([&](int) { return a; }, block, first, gradients);
          for (int f = 0; f < 7; ++f) {
            DP_VECTORISE
            for (int i = 0; i < kLanes; ++i) {
              sums[f][i] += ValueAndGradient<double>::weighted(gradients[f][i], weights[i]);
            }
          }
        }
      }
      for (int f = 0; f < 7; ++f) {
        double sum = 0;
        for (const double part : sums[f]) sum += part;
        grad_a[row * 7 + f] = T(sum);
      }
    });
  }

  // Calls body(a, b, first, count) for each SoA block of pairs, where `first` is the index of the
  // block's first pair.
  template <Metric kind, typename T, typename Body>
  void each_block(const Aligned<T>& problem, const Body& body) const {
    each(ceil_div(problem.count, kSoaSize), 8, [=](int64_t item) {
      const int64_t first = item * kSoaSize,
                    count = lesser<int64_t>(problem.count - first, kSoaSize);
      SoaBlock a, b;
      a.load(problem.a + first * 7, count, is_3d(kind));
      b.load(problem.b + first * 7, count, is_3d(kind));
      body(a, b, first, count);
    });
  }

  template <Metric kind, typename T>
  void aligned(const Aligned<T>& problem, T* result) const {
    each_block<kind>(problem,
                     [=](const SoaBlock& a, const SoaBlock& b, int64_t first, int64_t count) {
                       double values[kSoaSize];
                       DP_VECTORISE
                       for (int i = 0; i < kSoaSize; ++i)
                         values[i] = compute_metric<kind>(a[i], b[i]).value;
                       for (int i = 0; i < count; ++i) result[first + i] = T(values[i]);
                     });
  }

  template <Metric kind, typename T>
  void aligned_backward(const Aligned<T>& problem, const T* grad, T* grad_a) const {
    each_block<kind>(
        problem, [=](const SoaBlock& a, const SoaBlock& b, int64_t first, int64_t count) {
          double gradients[7][kSoaSize];
          differentiate<kind>([&](int i) { return a[i]; }, b, 0, gradients);
          for (int i = 0; i < count; ++i) {
            for (int f = 0; f < 7; ++f) {
              grad_a[(first + i) * 7 + f] =
                  T(ValueAndGradient<double>::weighted(gradients[f][i], grad[first + i]));
            }
          }
        });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("pairwise_iou(Tensor a, Tensor b, int metric) -> Tensor");
  m.def("pairwise_iou_backward(Tensor grad, Tensor a, Tensor b, int metric) -> Tensor");
  m.def("aligned_iou(Tensor a, Tensor b, int metric) -> Tensor");
  m.def("aligned_iou_backward(Tensor grad, Tensor a, Tensor b, int metric) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) { register_iou<CpuKernels>(m); }

}  // namespace dp::boxes
