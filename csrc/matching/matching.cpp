// KITTI's matching of detections to true objects, for every score threshold at once.
//
// The official evaluator matches each frame afresh at each threshold. Here a frame's detections
// enter by falling score, and each is credited with the change that it makes to the frame's tally.
// Summing those changes down to any score gives the tally at that threshold.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace py = pybind11;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

enum Role : int8_t { kAbsent, kNeutral, kCounted };  // as in dp_kernels/matching.py

struct Link {
  int64_t truth, detection;
  double overlap, similarity;
};

struct Tally {
  double hits = 0, spared = 0, similarity = 0;  // spared: claimed, so not false positives after all
};

struct Matcher {
  const int8_t *truth_roles, *detection_roles;
  const double* scores;
  const bool* forgiven;
  std::vector<char> entered, claimed;

  // Each truth in turn claims the free detection with the highest `rank`; ties go to the first.
  template <typename Rank, typename Claim>
  void assign(const std::vector<Link>& links, const Rank& rank, const Claim& claim) {
    for (size_t i = 0; i < links.size();) {
      const Link* best = nullptr;
      for (const int64_t truth = links[i].truth; i < links.size() && links[i].truth == truth; ++i) {
        const Link& link = links[i];
        const bool free = entered[link.detection] && !claimed[link.detection];
        if (free && (!best || rank(link) > rank(*best))) best = &link;
      }
      if (!best) continue;
      claimed[best->detection] = true;
      claim(*best, truth_roles[best->truth] == kCounted && counts(*best));
    }
    for (const Link& link : links) claimed[link.detection] = false;
  }

  bool counts(const Link& link) const { return detection_roles[link.detection] == kCounted; }

  Tally tally(const std::vector<Link>& links) {
    Tally sum;
    const auto rank = [&](const Link& link) { return counts(link) ? link.overlap : -HUGE_VAL; };
    assign(links, rank, [&](const Link& link, bool hit) {
      sum.hits += hit;
      sum.spared += counts(link) && !forgiven[link.detection];
      sum.similarity += hit ? link.similarity : 0;
    });
    return sum;
  }

  void match_frame(const std::vector<Link>& links, double* changes, bool* leading) {
    std::vector<int64_t> order;
    for (const Link& link : links) order.push_back(link.detection);
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
    });
    order.erase(std::unique(order.begin(), order.end()), order.end());

    Tally before;
    for (const int64_t detection : order) {
      entered[detection] = true;
      const Tally after = tally(links);
      changes[3 * detection] += after.hits - before.hits;
      changes[3 * detection + 1] -= after.spared - before.spared;
      changes[3 * detection + 2] += after.similarity - before.similarity;
      before = after;
    }
    assign(
        links, [&](const Link& link) { return scores[link.detection]; },
        [&](const Link& link, bool hit) { leading[link.detection] = hit; });
  }
};

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(std::string("match_detections: ") + message);
}

py::tuple match(Array<int64_t> truth_index, Array<int64_t> detection_index, Array<double> overlap,
                Array<double> similarity, Array<int8_t> truth_roles, Array<int8_t> detection_roles,
                Array<double> scores, Array<bool> forgiven) {
  const int64_t count = overlap.size(), truths = truth_roles.size(), detections = scores.size();
  require(
      truth_index.size() == count && detection_index.size() == count && similarity.size() == count,
      "the candidates' arrays must have one length");
  require(detection_roles.size() == detections && forgiven.size() == detections,
          "the detections' arrays must have one length");
  require(std::none_of(scores.data(), scores.data() + detections, [](double s) { return s != s; }),
          "a score is NaN");

  // A frame ends where no later link names one of its detections or truths.
  std::vector<Link> links;
  std::vector<size_t> last_use(detections);
  for (int64_t i = 0; i < count; ++i) {
    const Link link{truth_index.data()[i], detection_index.data()[i], overlap.data()[i],
                    similarity.data()[i]};
    require(0 <= link.truth && link.truth < truths && 0 <= link.detection &&
                link.detection < detections,
            "a candidate's index is out of range");
    require(i == 0 || std::pair(truth_index.data()[i - 1], detection_index.data()[i - 1]) <
                          std::pair(link.truth, link.detection),
            "candidates must be sorted by truth, then by detection");
    if (truth_roles.data()[link.truth] == kAbsent) continue;
    if (detection_roles.data()[link.detection] == kAbsent) continue;
    last_use[link.detection] = links.size();
    links.push_back(link);
  }

  Array<double> changes({detections, int64_t(3)});
  Array<bool> leading(detections);
  double* change = changes.mutable_data();
  for (int64_t d = 0; d < detections; ++d) {
    change[3 * d] = change[3 * d + 2] = 0;
    change[3 * d + 1] = detection_roles.data()[d] == kCounted && !forgiven.data()[d];
    leading.mutable_data()[d] = false;
  }

  Matcher matcher{truth_roles.data(), detection_roles.data(),        scores.data(),
                  forgiven.data(),    std::vector<char>(detections), std::vector<char>(detections)};
  std::vector<Link> frame;
  for (size_t i = 0, end = 0; i < links.size(); ++i) {
    frame.push_back(links[i]);
    end = std::max(end, last_use[links[i].detection]);
    if (i < end || (i + 1 < links.size() && links[i + 1].truth == links[i].truth)) continue;
    matcher.match_frame(frame, change, leading.mutable_data());
    frame.clear();
  }
  return py::make_tuple(changes, leading);
}

}  // namespace

PYBIND11_MODULE(_matching, module) { module.def("match", &match); }
