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
  int64_t largest = 0;          // the length of the longest group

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
    for (int64_t g = 0; g < size(); ++g) largest = greater(largest, length(g));
  }

  int64_t size() const { return starts.size() - 1; }
  int64_t length(int64_t g) const { return starts[g + 1] - starts[g]; }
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
  static constexpr int64_t kGrain = 512;  // the fewest boxes that are worth a thread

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
    std::vector<uint8_t> is_kept(count);
    const int64_t threads = lesser(groups.size(), ceil_div(count, kGrain));
    Tasks tasks{groups.size()};
    each(lesser<int64_t>(threads, torch::stable::get_num_threads()), 1, [&](int64_t) {
      GreedyNms<Rule> nms(problem.rule);
      const std::unique_ptr<RankedBox[]> boxes(new RankedBox[groups.largest]);
      prefer_huge_pages(boxes.get(), groups.largest * sizeof(RankedBox));
      for (int64_t g; tasks.take(g);) {
        load_group(problem, b, groups, g, boxes.get());
        nms.run(boxes.get(), groups.length(g), problem.max_keep, is_kept.data());
      }
    });
    return is_kept;
  }

  // Loads the boxes of group g. This uses all threads, unless they are busy with other groups.
  template <typename Rule>
  void load_group(const NmsProblem<Rule>& problem, int64_t b, const LabelGroups& groups, int64_t g,
                  RankedBox* boxes) const {
    const int64_t start = groups.starts[g], last = groups.starts.back() - 1;
    each(groups.length(g), kGrain, [problem, b, &groups, start, last, boxes](int64_t i) {
      const auto rank = [&](int64_t ahead) { return groups.rank(lesser(start + i + ahead, last)); };
      const auto record = [&](int64_t r) { return problem.record(b, problem.index_of_rank(b, r)); };
      __builtin_prefetch(problem.order + b * problem.count + rank(32));
      __builtin_prefetch(record(rank(16)));
      boxes[i] = {problem.rule.template load<double>(record(rank(0))), rank(0)};
    });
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
