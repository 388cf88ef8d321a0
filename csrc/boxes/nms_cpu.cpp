// NMS on the CPU. Each label of each sample is an independent problem, and threads share them.
#include <memory>

#include "boxes/nms_binding.h"
#include "boxes/nms_centers.h"
#include "boxes/nms_greedy.h"
#include "boxes/radix_sort.h"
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
      ranks.resize(count);
      sort_indices(count, [&](int64_t r) { return keys[r]; }, ranks.data());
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
};

struct CpuKernels : Cpu {
  using Cpu::Cpu;
  static constexpr int64_t kGrain = 512;  // the fewest boxes that are worth a thread

  Tensor descending_order(const Tensor& scores) const {
    const int64_t count = scores.size(1);
    Tensor order = empty(scores, {scores.size(0), count}, ScalarType::Long);
    dispatch_real(scores, [&](auto real) {
      const auto* values = in<decltype(real)>(scores);
      int64_t* const indices = out<int64_t>(order);
      each(scores.size(0), ceil_div(8 * kGrain, count + 1), [=](int64_t b) {
        const auto key_of = [row = values + b * count](int64_t i) {
          return descending_key(row[i]);
        };
        sort_indices(count, key_of, indices + b * count);
      });
    });
    return order;
  }

  template <typename Rule>
  void suppress(const NmsProblem<Rule>& problem, const Tensor&) const {
    for (int64_t i = 0; problem.rules && i < problem.batch * problem.count; ++i) {
      STD_TORCH_CHECK(problem.has_rule(problem.labels[i]),
                      "NMS has a limit for each label from 0 to ", problem.rule_count - 1,
                      ", but labels holds ", problem.labels[i]);
    }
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
      std::optional<GreedyNms<Rule>> nms;
      std::unique_ptr<RankedBox[]> boxes;
      for (int64_t g; tasks.take(g);) {
        if (!groups.length(g)) continue;
        const int64_t first = problem.index_of_rank(b, groups.rank(groups.starts[g]));
        const Rule rule = problem.rule_for(problem.label(b, first));
        if constexpr (Rule::kWidth == 2) {
          if (scan_centers(problem, rule, b, groups, g, is_kept.data())) continue;
        }
        if (!nms || problem.rules) nms.emplace(rule);
        if (!boxes) {
          boxes.reset(new RankedBox[groups.largest]);
          prefer_huge_pages(boxes.get(), groups.largest * sizeof(RankedBox));
        }
        load_group(problem, rule, b, groups, g, boxes.get());
        using T = typename Rule::Stored;
        if constexpr (std::is_same_v<Rule, CenterRule<T, Window<T>>>) {
          drop_spanned_axes(rule.region, boxes.get(), groups.length(g));
        }
        nms->run(boxes.get(), groups.length(g), problem.max_keep, is_kept.data());
      }
    });
    return is_kept;
  }

  // Decides the centres of group g and returns true, or returns false having kept only some.
  template <typename Rule>
  static bool scan_centers(const NmsProblem<Rule>& problem, Rule rule, int64_t b,
                           const LabelGroups& groups, int64_t g, uint8_t* is_kept) {
    const auto rank = [&](int64_t i) { return groups.rank(groups.starts[g] + i); };
    return CenterScan<Rule>().run(
        rule, groups.length(g), problem.max_keep,
        [&](int64_t i) { return problem.record(b, problem.index_of_rank(b, rank(i))); },
        [&](int64_t i) { is_kept[rank(i)] = true; });
  }

  // Loads the boxes of group g. This uses all threads, unless they are busy with other groups.
  template <typename Rule>
  void load_group(const NmsProblem<Rule>& problem, Rule rule, int64_t b, const LabelGroups& groups,
                  int64_t g, RankedBox* boxes) const {
    const int64_t start = groups.starts[g], last = groups.starts.back() - 1;
    each(groups.length(g), kGrain, [problem, rule, b, &groups, start, last, boxes](int64_t i) {
      const auto rank = [&](int64_t ahead) { return groups.rank(lesser(start + i + ahead, last)); };
      const auto record = [&](int64_t r) { return problem.record(b, problem.index_of_rank(b, r)); };
      __builtin_prefetch(problem.order + b * problem.count + rank(32));
      __builtin_prefetch(record(rank(16)));
      boxes[i] = {rule.template load<double>(record(rank(0))), rank(0)};
    });
  }
};

}  // namespace

#define DP_INPUTS                                                                            \
  "Tensor detections, Tensor scores, Tensor? labels, SymInt max_keep, float[] limits, bool " \
  "per_label"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("nms_by_overlap(" DP_INPUTS ", bool in_3d) -> (Tensor, Tensor)");
  m.def("nms_by_center(" DP_INPUTS ") -> (Tensor, Tensor)");
  m.def("nms_by_circle(" DP_INPUTS ") -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) { register_nms<CpuKernels>(m); }

}  // namespace dp::boxes
