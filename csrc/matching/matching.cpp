// KITTI's matching of detections to ground-truth objects, for every score threshold at once.
//
// The official evaluator matches each frame afresh at each threshold. Here a frame's detections are
// added by descending score, and each is credited with the change that it makes to the frame's
// counts. Summing those changes down to any score gives the counts at that threshold.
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

// A ground-truth object and a detection that overlap enough to match.
struct Pair {
  int64_t truth, detection;
  double overlap, similarity;
};

struct Counts {
  double true_positives = 0;
  double matched = 0;  // matched detections that would otherwise be false positives
  double similarity = 0;
};

struct Matcher {
  const int8_t *truth_roles, *detection_roles;
  const double* scores;
  const bool* forgiven;
  std::vector<char> above_threshold, claimed;

  // Each ground-truth object in turn takes the unmatched detection with the highest `rank`, and
  // `claim` is called on the pair. Ties go to the first detection.
  template <typename Rank, typename Claim>
  void assign(const std::vector<Pair>& pairs, const Rank& rank, const Claim& claim) {
    for (size_t i = 0; i < pairs.size();) {
      const Pair* best = nullptr;
      for (const int64_t truth = pairs[i].truth; i < pairs.size() && pairs[i].truth == truth; ++i) {
        const Pair& pair = pairs[i];
        const bool free = above_threshold[pair.detection] && !claimed[pair.detection];
        if (free && (!best || rank(pair) > rank(*best))) best = &pair;
      }
      if (!best) continue;
      claimed[best->detection] = true;
      claim(*best, truth_roles[best->truth] == kCounted && is_counted(*best));
    }
    for (const Pair& pair : pairs) claimed[pair.detection] = false;
  }

  bool is_counted(const Pair& pair) const { return detection_roles[pair.detection] == kCounted; }

  Counts count_matches(const std::vector<Pair>& pairs) {
    Counts sum;
    const auto rank = [&](const Pair& pair) { return is_counted(pair) ? pair.overlap : -HUGE_VAL; };
    assign(pairs, rank, [&](const Pair& pair, bool is_true_positive) {
      sum.true_positives += is_true_positive;
      sum.matched += is_counted(pair) && !forgiven[pair.detection];
      sum.similarity += is_true_positive ? pair.similarity : 0;
    });
    return sum;
  }

  // Adds each detection's effect on the true positives, false positives and similarity to its three
  // `changes`. Sets `leading` for the true positives when objects choose detections by score.
  void match_frame(const std::vector<Pair>& pairs, double* changes, bool* leading) {
    std::vector<int64_t> order;
    for (const Pair& pair : pairs) order.push_back(pair.detection);
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
    });
    order.erase(std::unique(order.begin(), order.end()), order.end());

    Counts before;
    for (const int64_t detection : order) {
      above_threshold[detection] = true;
      const Counts after = count_matches(pairs);
      changes[3 * detection] += after.true_positives - before.true_positives;
      changes[3 * detection + 1] -= after.matched - before.matched;
      changes[3 * detection + 2] += after.similarity - before.similarity;
      before = after;
    }
    assign(
        pairs, [&](const Pair& pair) { return scores[pair.detection]; },
        [&](const Pair& pair, bool is_true_positive) {
          leading[pair.detection] = is_true_positive;
        });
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

  // The pairs are split into frames, each of which ends where no later pair shares one of its
  // detections or ground-truth objects.
  std::vector<Pair> pairs;
  std::vector<size_t> last_use(detections);
  for (int64_t i = 0; i < count; ++i) {
    const Pair pair{truth_index.data()[i], detection_index.data()[i], overlap.data()[i],
                    similarity.data()[i]};
    require(0 <= pair.truth && pair.truth < truths && 0 <= pair.detection &&
                pair.detection < detections,
            "a candidate's index is out of range");
    require(i == 0 || std::pair(truth_index.data()[i - 1], detection_index.data()[i - 1]) <
                          std::pair(pair.truth, pair.detection),
            "candidates must be sorted by truth, then by detection");
    if (truth_roles.data()[pair.truth] == kAbsent) continue;
    if (detection_roles.data()[pair.detection] == kAbsent) continue;
    last_use[pair.detection] = pairs.size();
    pairs.push_back(pair);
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
  std::vector<Pair> frame;
  for (size_t i = 0, end = 0; i < pairs.size(); ++i) {
    frame.push_back(pairs[i]);
    end = std::max(end, last_use[pairs[i].detection]);
    if (i < end || (i + 1 < pairs.size() && pairs[i + 1].truth == pairs[i].truth)) continue;
    matcher.match_frame(frame, change, leading.mutable_data());
    frame.clear();
  }
  return py::make_tuple(changes, leading);
}

}  // namespace

PYBIND11_MODULE(_matching, module) { module.def("match", &match); }
