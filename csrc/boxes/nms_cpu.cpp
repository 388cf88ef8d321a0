// NMS on the CPU. Each label of each sample is an independent problem, and threads share them.
#include <memory>
#include <numeric>

#include "boxes/nms_binding.h"
#include "boxes/nms_greedy.h"
#include "common/cpu.h"

namespace dp::boxes {
namespace {

// The ranks of a sample's first boxes, grouped by label and ascending within each group.
struct LabelGroups {
  std::vector<int64_t> ranks;   // left empty if there are no labels, for 0, 1, 2, ...
  std::vector<int64_t> starts;  // of each group, followed by the end of the last

  // Groups the `count` highest-ranked boxes of sample b, by a stable radix sort of their labels.
  template <typename Rule>
  LabelGroups(const NmsProblem<Rule>& problem, int64_t b, int64_t count) : starts{0} {
    if (problem.labels && count > 0) {
      std::vector<uint64_t> keys(count);
      for (int64_t r = 0; r < count; ++r) keys[r] = problem.label(b, problem.index_of_rank(b, r));
      sort_ranks(keys);
      for (int64_t i = 1; i < count; ++i) {
        if (keys[ranks[i]] != keys[ranks[i - 1]]) starts.push_back(i);
      }
    }
    starts.push_back(count);
  }

  int64_t size() const { return starts.size() - 1; }
  int64_t rank(int64_t i) const { return ranks.empty() ? i : ranks[i]; }

 private:
  void sort_ranks(const std::vector<uint64_t>& keys) {
    constexpr uint64_t kDigitBits = 11, kDigitMask = (1 << kDigitBits) - 1;
    uint64_t varying = 0;  // the bits in which any keys differ
    for (const uint64_t key : keys) varying |= key ^ keys[0];
    ranks.resize(keys.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::vector<int64_t> sorted(keys.size());
    for (int shift = 0; shift < 64; shift += kDigitBits) {
      const uint64_t mask = varying >> shift & kDigitMask;
      if (mask == 0) continue;
      std::vector<int64_t> next(mask + 2);
      for (const uint64_t key : keys) ++next[(key >> shift & mask) + 1];
      std::partial_sum(next.begin(), next.end(), next.begin());
      for (const int64_t rank : ranks) sorted[next[keys[rank] >> shift & mask]++] = rank;
      ranks.swap(sorted);
    }
  }
};

struct CpuKernels : Cpu {
  using Cpu::Cpu;

  template <typename Rule>
  void suppress(const NmsProblem<Rule>& problem, const Tensor&) const {
    torch::stable::parallel_for(0, problem.batch, 1, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) suppress_sample(problem, b);
    });
  }

  // No box affects one that outranks it. So where `max_keep` is small, the highest-ranked boxes are
  // tried alone, and more are taken only if too few of them are kept.
  template <typename Rule>
  void suppress_sample(const NmsProblem<Rule>& problem, int64_t b) const {
    int64_t *kept = problem.kept + b * problem.max_keep, total = 0;
    for (int64_t count = 0; count < problem.count && total < problem.max_keep;) {
      count = greater(4 * problem.max_keep, 16 * count);
      if (count > problem.count / 8) count = problem.count;
      const std::vector<uint8_t> is_kept = decide(problem, b, count);
      total = 0;
      for (int64_t rank = 0; rank < count && total < problem.max_keep; ++rank) {
        kept[total] = problem.index_of_rank(b, rank), total += is_kept[rank];
      }
    }
    std::fill(kept + total, kept + problem.max_keep, -1);
    problem.kept_counts[b] = total;
  }

  // Returns, by rank, whether each of the first `count` boxes of sample b is kept. The flags after
  // the first `max_keep` that are set mean nothing.
  template <typename Rule>
  std::vector<uint8_t> decide(const NmsProblem<Rule>& problem, int64_t b, int64_t count) const {
    const LabelGroups groups(problem, b, count);
    const std::unique_ptr<RankedBox[]> boxes(new RankedBox[count]);
    prefer_huge_pages(boxes.get(), count * sizeof(RankedBox));
    each(count, 512, [problem, b, count, &groups, boxes = boxes.get()](int64_t i) {
      const auto record = [&](int64_t at) {
        return problem.record(b, problem.index_of_rank(b, groups.rank(at)));
      };
      __builtin_prefetch(record(lesser(i + 16, count - 1)));
      boxes[i] = {problem.rule.template load<double>(record(i)), groups.rank(i)};
    });

    std::vector<uint8_t> is_kept(count);
    const int64_t threads = lesser(groups.size(), ceil_div(count, 512));
    Tasks tasks{groups.size()};
    each(lesser<int64_t>(threads, torch::stable::get_num_threads()), 1, [&](int64_t) {
      GreedyNms<Rule> nms(problem.rule);
      for (int64_t g; tasks.take(g);) {
        const int64_t start = groups.starts[g];
        nms.run(&boxes[start], groups.starts[g + 1] - start, problem.max_keep, is_kept.data());
      }
    });
    return is_kept;
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "nms_by_overlap(Tensor boxes, Tensor order, Tensor? labels, SymInt max_keep, "
      "float threshold, bool in_3d) -> (Tensor, Tensor)");
  m.def(
      "nms_by_center(Tensor centers, Tensor order, Tensor? labels, SymInt max_keep, "
      "float window_x, float window_y) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) { register_nms<CpuKernels>(m); }

}  // namespace dp::boxes
