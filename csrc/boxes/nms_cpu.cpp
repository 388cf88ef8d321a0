// Suppression on the CPU: by falling score, each box meets the nearby boxes that were kept so far.
#include <memory>
#include <utility>

#include "boxes/nms_binding.h"
#include "boxes/strip.h"
#include "common/cpu.h"

namespace dp::boxes {
namespace {

// The kept boxes, in up to 64 districts. A box joins the district whose seed is nearest, and widens
// the disc around it. Seeds are taken from the boxes, so districts follow any scale or density.
class Survivors {
 public:
  Survivors(const Exact* boxes, int64_t count)
      : districts_(clamp<int64_t>(count / 512, 1, kStrip)) {
    bounds_.clear();
    pack_.clear();
    for (size_t d = 0; d < districts_.size() && count > 0; ++d) {
      // Golden-ratio steps do not fall in step with the rows of an anchor grid.
      const Disc<double> seed = boxes[int64_t(fmod(d * 0.6180339887, 1) * count)].disc;
      bounds_.x[d] = seed.x, bounds_.y[d] = seed.y;
    }
  }

  // Packs the boxes that are near enough into vectors, so that no lane computes in vain.
  template <typename Rule>
  bool suppress(const Rule rule, const Exact box, int64_t label) {
    int packed = 0;
    for (uint64_t districts = bounds_.near(box.disc); districts; districts &= districts - 1) {
      for (const Block& block : districts_[__builtin_ctzll(districts)]) {
        for (uint64_t near = block.boxes.near(box.disc); near; near &= near - 1) {
          const int i = __builtin_ctzll(near);
          if (block.labels[i] != label) continue;
          pack_.set(packed++, block.boxes[i]);
          if (packed == kLanes && any_clash(rule, box, std::exchange(packed, 0))) return true;
        }
      }
    }
    return packed > 0 && any_clash(rule, box, packed);
  }

  void add(const Exact& box, int64_t label) {
    if (box.is_empty()) return;  // an empty box suppresses nothing
    size_t home = 0;
    double least = HUGE_VAL;
    for (size_t d = 0; d < districts_.size(); ++d) {
      const double distance = box.disc.squared_distance(bounds_[d].disc);
      if (distance < least) home = d, least = distance;
    }
    const double reach = Disc<double>::around(0, 0, sqrt(least) + box.disc.radius).radius;
    bounds_.radius[home] = fmax(bounds_.radius[home], reach);

    std::vector<Block>& blocks = districts_[home];
    if (blocks.empty() || blocks.back().count == kStrip) blocks.emplace_back().boxes.clear();
    Block& block = blocks.back();
    block.boxes.set(block.count, box);
    block.labels[block.count++] = label;
  }

 private:
  struct Block {
    Strip boxes;
    int64_t labels[kStrip];
    int count;
  };

  template <typename Rule>
  bool any_clash(const Rule rule, const Exact box, int count) const {
    double values[kLanes];
    DP_VECTORISE
    for (int i = 0; i < kLanes; ++i) values[i] = rule.compare(pack_[i], box);
    return std::any_of(values, values + count, [&](double value) { return rule.clashes(value); });
  }

  Strip bounds_;  // only its discs are used
  Strip pack_;
  std::vector<std::vector<Block>> districts_;
};

struct CpuKernels : Cpu {
  using Cpu::Cpu;

  template <typename Rule>
  void suppress(const Suppression<Rule>& job, const Tensor&) const {
    const std::unique_ptr<Exact[]> owner(new Exact[job.batch * job.count]);  // by falling score
    each(job.batch * job.count, 512, [job, ranked = owner.get()](int64_t i) {
      const int64_t b = i / job.count;
      ranked[i] = job.rule.template load<double>(job.record(b, job.ranked(b, i % job.count)));
    });
    each(job.batch, 1, [job, all = owner.get()](int64_t b) {
      const Exact* ranked = all + b * job.count;
      int64_t *kept = job.kept + b * job.max_keep, total = 0;
      Survivors survivors(ranked, job.count);
      for (int64_t rank = 0; rank < job.count && total < job.max_keep; ++rank) {
        const int64_t index = job.ranked(b, rank), label = job.label(b, index);
        if (survivors.suppress(job.rule, ranked[rank], label)) continue;
        survivors.add(ranked[rank], label);
        kept[total++] = index;
      }
      std::fill(kept + total, kept + job.max_keep, -1);
      job.kept_counts[b] = total;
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
