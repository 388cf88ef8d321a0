// Walks a tensor in rows of adjacent values, each lane of which stays in one channel.
//
// That gives channels-last and channels_first tensors, of any channel count, the same vector loops.
// The cut into tasks depends on the shape alone, so no sum depends on the number of threads.
#pragma once

#include <numeric>

#include "common/cpu.h"

namespace dp::norm {

// [batch, channels, pixels] if channels_first, and otherwise [batch, pixels, channels].
struct Layout {
  static constexpr int64_t kLanes = 256, kRows = 128;  // few enough rows to sum in float32

  const int64_t batch, channels, pixels;
  const bool channels_first;
  const int64_t mixed = channels_first ? 1 : channels;  // the channels that share a row
  const int64_t plane = pixels * mixed;                 // the values that one run of rows covers
  const int64_t unit = std::lcm(mixed, 16);
  const int64_t lanes = lesser(ceil_div(kLanes, unit) * unit, plane);
  const int64_t tasks_per_plane = ceil_div(plane, lanes* kRows);
  const int64_t tasks = batch * (channels / mixed) * tasks_per_plane;

  // Where the partial result of channel c is, for each of the `tasks_per_plane`. c is b * C + c.
  int64_t partial(int64_t c, int64_t part) const {
    return (c / mixed * tasks_per_plane + part) * mixed + c % mixed;
  }
};

// A thread's share of rows, with `count` arrays of a value per lane.
template <typename T, int count>
struct Task {
  const Layout& layout;
  std::vector<T> memory = std::vector<T>(count * layout.lanes);
  int64_t number = 0, begin = 0, end = 0;

  T* lanes(int k) { return memory.data() + k * layout.lanes; }

  // Gives each lane its channel's entry of `table`, which is [batch * channels].
  const T* spread(int k, const std::vector<T>& table) {
    const T* own = table.data() + number / layout.tasks_per_plane * layout.mixed;
    if (layout.mixed == 1) std::fill_n(lanes(k), layout.lanes, *own);
    for (int64_t i = 0; layout.mixed > 1 && i < layout.lanes; i += layout.mixed) {
      std::copy_n(own, layout.mixed, lanes(k) + i);
    }
    return lanes(k);
  }

  T* zeros(int k) { return std::fill_n(lanes(k), layout.lanes, T(0)) - layout.lanes; }

  // Calls visit(index in the tensor, lane) for each value.
  template <typename Visit>
  void each(const Visit visit) const {
    for (int64_t first = begin; first < end; first += layout.lanes) {
      const int64_t width = lesser(layout.lanes, end - first);
      DP_VECTORISE
      for (int64_t lane = 0; lane < width; ++lane) visit(first + lane, lane);
    }
  }

  // Calls visit(lane, how many values it saw, the index of its channel's partial result).
  template <typename Visit>
  void each_lane(const Visit& visit) const {
    const int64_t rows = (end - begin) / layout.lanes, rest = (end - begin) % layout.lanes;
    for (int64_t first = 0; first < lesser(layout.lanes, end - begin); first += layout.mixed) {
      for (int64_t c = 0; c < layout.mixed; ++c) {
        visit(first + c, rows + (first < rest), number * layout.mixed + c);
      }
    }
  }
};

template <typename T, int count, typename Work>
void for_each_tile(const Cpu& cpu, const Layout& layout, const Work& work) {
  const int64_t length = layout.lanes * Layout::kRows;
  const int64_t bunch = ceil_div(Layout::kLanes * Layout::kRows, lesser(length, layout.plane));
  cpu.share(ceil_div(layout.tasks, bunch), [&](Tasks& bunches) {
    Task<T, count> task{layout};
    for (int64_t k; bunches.take(k);) {
      for (task.number = k * bunch; task.number < lesser((k + 1) * bunch, layout.tasks);
           ++task.number) {
        const int64_t base = task.number / layout.tasks_per_plane * layout.plane;
        task.begin = base + task.number % layout.tasks_per_plane * length;
        task.end = lesser(task.begin + length, base + layout.plane);
        work(task);
      }
    }
  });
}

}  // namespace dp::norm
