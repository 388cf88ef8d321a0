// Suppression on the CPU: by falling score, each box meets the nearby boxes that were kept so far.
#include <memory>
#include <utility>

#include "boxes/nms_binding.h"
#include "boxes/soa_block.h"
#include "common/cpu.h"

namespace dp::boxes {
namespace {

// The kept boxes, in up to 64 districts. A box joins the district whose seed is nearest, and widens
// the disc around it. Seeds are taken from the boxes, so districts follow any scale or density.
class Survivors {
 public:
  Survivors(const RotatedBox64* boxes, int64_t count)
      : districts_(clamp<int64_t>(count / 512, 1, kSoaSize)) {
    bounds_.clear();
    pack_.clear();
    for (size_t d = 0; d < districts_.size() && count > 0; ++d) {
      // Golden-ratio steps do not fall in step with the rows of an anchor grid.
      const Circle<double> seed = boxes[int64_t(fmod(d * 0.6180339887, 1) * count)].circle;
      bounds_.x[d] = seed.x, bounds_.y[d] = seed.y;
    }
  }

  // Packs the boxes that are near enough into vectors, so that no lane computes in vain.
  template <typename Rule>
  bool suppress(const Rule rule, const RotatedBox64 box, int64_t label) {
    int packed = 0;
    for (uint64_t districts = bounds_.near(box.circle); districts; districts &= districts - 1) {
      for (const Block& block : districts_[__builtin_ctzll(districts)]) {
        for (uint64_t near = block.boxes.near(box.circle); near; near &= near - 1) {
          const int i = __builtin_ctzll(near);
          if (block.labels[i] != label) continue;
          pack_.set(packed++, block.boxes[i]);
          if (packed == kLanes && any_clash(rule, box, std::exchange(packed, 0))) return true;
        }
      }
    }
    return packed > 0 && any_clash(rule, box, packed);
  }

  void add(const RotatedBox64& box, int64_t label) {
    if (box.is_empty()) return;  // an empty box suppresses nothing
    size_t home = 0;
    double least = HUGE_VAL;
    for (size_t d = 0; d < districts_.size(); ++d) {
      const double distance = box.circle.squared_distance(bounds_[d].circle);
      if (distance < least) home = d, least = distance;
    }
    const double reach = Circle<double>::around(0, 0, sqrt(least) + box.circle.radius).radius;
    bounds_.radius[home] = fmax(bounds_.radius[home], reach);

    std::vector<Block>& blocks = districts_[home];
    if (blocks.empty() || blocks.back().count == kSoaSize) blocks.emplace_back().boxes.clear();
    Block& block = blocks.back();
    block.boxes.set(block.count, box);
    block.labels[block.count++] = label;
  }

 private:
  struct Block {
    SoaBlock boxes;
    int64_t labels[kSoaSize];
    int count;
  };

  template <typename Rule>
  bool any_clash(const Rule rule, const RotatedBox64 box, int count) const {
    double values[kLanes];
    DP_VECTORISE
    for (int i = 0; i < kLanes; ++i) values[i] = rule.compare(pack_[i], box);
    return std::any_of(values, values + count, [&](double value) { return rule.suppresses(value); });
  }

  SoaBlock bounds_;  // only its discs are used
  SoaBlock pack_;
  std::vector<std::vector<Block>> districts_;
};

struct CpuKernels : Cpu {
  using Cpu::Cpu;

  template <typename Rule>
  void suppress(const NmsProblem<Rule>& problem, const Tensor&) const {
    const std::unique_ptr<RotatedBox64[]> owner(new RotatedBox64[problem.batch * problem.count]);  // by falling score
    each(problem.batch * problem.count, 512, [problem, index_of_rank = owner.get()](int64_t i) {
      const int64_t b = i / problem.count;
      index_of_rank[i] = problem.rule.template load<double>(problem.record(b, problem.index_of_rank(b, i % problem.count)));
    });
    each(problem.batch, 1, [problem, all = owner.get()](int64_t b) {
      const RotatedBox64* index_of_rank = all + b * problem.count;
      int64_t *kept = problem.kept + b * problem.max_keep, total = 0;
      Survivors survivors(index_of_rank, problem.count);
      for (int64_t rank = 0; rank < problem.count && total < problem.max_keep; ++rank) {
        const int64_t index = problem.index_of_rank(b, rank), label = problem.label(b, index);
        if (survivors.suppress(problem.rule, index_of_rank[rank], label)) continue;
        survivors.add(index_of_rank[rank], label);
        kept[total++] = index;
      }
      std::fill(kept + total, kept + problem.max_keep, -1);
      problem.kept_counts[b] = total;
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
