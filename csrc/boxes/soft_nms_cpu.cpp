// Soft NMS on the CPU. Each label of each sample is an independent problem, and threads share them.
//
// A bounding volume hierarchy finds the boxes that a kept one may lower, and a heap finds the next
// to keep. A lowered score stays where it is in the heap until it comes to the top.
#include "boxes/bvh.h"
#include "boxes/radix_sort.h"
#include "boxes/soa_block.h"
#include "boxes/soft_nms.h"
#include "common/cpu.h"

namespace dp::boxes {
namespace {

// Soft NMS among boxes that share a sample and a label.
template <typename T>
class SoftNms {
 public:
  SoftNms(const SoftNmsProblem<T>& problem, int64_t b, const int64_t* indices, int64_t count)
      : problem_(problem), boxes_(count), scores_(count), heap_(count), waiting_(count) {
    // `rank` holds a box's index in its sample. Those that can be lowered come first.
    int64_t first_inert = count;
    for (int64_t i = 0; i < count; ++i) {
      const RotatedBox64 box = problem.box(b, indices[i]);
      const bool is_inert = box.is_empty() || problem.rule.min_iou() >= 1;
      boxes_[is_inert ? --first_inert : searched_++] = {box, indices[i]};
    }
    if (searched_ > 0) bvh_.emplace(boxes_.data(), searched_, problem.rule.min_iou());
    for (int64_t i = 0; i < count; ++i) {
      scores_[i] = problem.scores[b * problem.count + boxes_[i].rank];
      heap_[i] = {{scores_[i], boxes_[i].rank}, i};
    }
    std::make_heap(heap_.begin(), heap_.end());
    near_.clear();
  }

  // Returns the kept boxes, best first.
  std::vector<Contender> run() {
    std::vector<Contender> kept;
    while (waiting_ > 0 && int64_t(kept.size()) < problem_.max_keep) {
      std::pop_heap(heap_.begin(), heap_.end());
      Entry& top = heap_.back();
      if (top.contender.score == scores_[top.place]) {
        kept.push_back(top.contender);
        --waiting_;
        if (top.place < searched_) lower_neighbours(top.place);
        heap_.pop_back();
      } else if (problem_.survives(scores_[top.place])) {
        top.contender.score = scores_[top.place];
        std::push_heap(heap_.begin(), heap_.end());
      } else {
        heap_.pop_back();
      }
    }
    return kept;
  }

 private:
  struct Entry {
    Contender contender;
    int64_t place;  // in boxes_ and scores_

    bool operator<(const Entry& o) const { return o.contender.outranks(contender); }
  };

  void lower_neighbours(int64_t kept) {
    bvh_->remove(kept);
    neighbours_.clear();
    bvh_->search(kept, [&](int64_t j) { neighbours_.push_back(j); });
    const RotatedBox64 box = boxes_[kept].box;
    for (size_t first = 0; first < neighbours_.size(); first += kLanes) {
      const int64_t* const places = &neighbours_[first];
      const int count = lesser<size_t>(neighbours_.size() - first, kLanes);
      for (int k = 0; k < count; ++k) near_.set(k, boxes_[places[k]].box);
      double ious[kLanes];
      DP_VECTORISE
      for (int k = 0; k < kLanes; ++k) ious[k] = iou(box, near_[k]);
      for (int k = 0; k < count; ++k) lower(places[k], ious[k]);
    }
  }

  void lower(int64_t place, double iou) {
    scores_[place] = problem_.lowered(scores_[place], iou);
    if (problem_.survives(scores_[place])) return;
    bvh_->remove(place);
    --waiting_;
  }

  SoaBlock near_;  // only the first kLanes are used
  const SoftNmsProblem<T>& problem_;
  std::vector<RankedBox> boxes_;
  std::vector<double> scores_;
  std::vector<Entry> heap_;
  std::vector<int64_t> neighbours_;
  std::optional<Bvh> bvh_;
  int64_t searched_ = 0;  // the number of boxes in it
  int64_t waiting_;       // the number that are neither kept nor dropped
};

struct SoftNmsOnCpu : Cpu {
  using Cpu::Cpu;
  static constexpr int64_t kGrain = 128;  // the fewest boxes that are worth a thread

  template <typename T>
  void run(const SoftNmsProblem<T>& problem) const {
    const int64_t grain = ceil_div(kGrain, problem.count + 1);
    torch::stable::parallel_for(0, problem.batch, grain, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) run_sample(problem, b);
    });
  }

  template <typename T>
  void run_sample(const SoftNmsProblem<T>& problem, int64_t b) const {
    std::vector<int64_t> indices(problem.count);
    sort_indices(
        problem.count, [&](int64_t i) { return uint64_t(problem.label(b, i)); }, indices.data());
    std::erase_if(indices, [&](int64_t i) {
      return !problem.survives(problem.scores[b * problem.count + i]);
    });
    const int64_t count = indices.size();
    std::vector<int64_t> starts;  // of each label's indices
    for (int64_t i = 0; i < count; ++i) {
      if (i == 0 || problem.label(b, indices[i]) != problem.label(b, indices[i - 1]))
        starts.push_back(i);
    }
    const int64_t groups = starts.size();
    starts.push_back(count);

    std::vector<std::vector<Contender>> by_label(groups);
    each(groups, ceil_div(kGrain * groups + 1, count + 1), [&](int64_t g) {
      by_label[g] = SoftNms<T>(problem, b, &indices[starts[g]], starts[g + 1] - starts[g]).run();
    });

    // The kept scores never rise, so sorting them gives the order in which they would be kept.
    std::vector<Contender> kept;
    for (const auto& part : by_label) kept.insert(kept.end(), part.begin(), part.end());
    if (groups > 1)
      std::sort(kept.begin(), kept.end(), [](auto x, auto y) { return x.outranks(y); });
    const int64_t total = lesser<int64_t>(kept.size(), problem.max_keep);
    for (int64_t place = 0; place < total; ++place) problem.write(b, place, kept[place]);
    for (int64_t place = total; place < problem.max_keep; ++place) problem.write_padding(b, place);
    problem.kept_counts[b] = total;
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "soft_nms(Tensor boxes, Tensor scores, Tensor? labels, SymInt max_keep, float iou_threshold, "
      "bool is_gaussian, float sigma, float min_score, bool in_3d) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("soft_nms", TORCH_BOX(&soft_nms<SoftNmsOnCpu>));
}

}  // namespace dp::boxes
