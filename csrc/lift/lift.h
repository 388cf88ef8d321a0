// The lift's passes on the CPU. Voxels exist a handful at a time, in one core's cache.
//
// A source is a `Frustum`, which samples the voxels, or `Stored`, which reads them. No result
// depends on the number of threads.
#pragma once

#include <cstring>

#include "common/cpu.h"
#include "lift/frustum.h"

namespace dp::lift {

template <typename T>
struct Stored {
  Volume voxels;
  std::optional<Volume> grad;

  struct Samples {};
  void select(Handful&, Samples&) const {}
  void read(const Handful& some, const Samples&, Rows<T>& rows) const { voxels.read(some, rows); }
  void scatter(const Handful& some, const Samples&, Rows<T>& rows) const {
    grad->write(some, rows);
  }
};

template <typename T>
struct Weight {
  const T* values;  // [levels, channels, outputs], both padded
  int64_t levels, channels, outputs, vector_bytes;

  int64_t per_level() const { return channels * outputs; }
};

template <typename T>
void sample(const Cpu& cpu, const Frustum<T>& frustum, const Volume& voxels) {
  const int64_t spans = ceil_div(voxels.cells, kHandful);
  cpu.share(voxels.batch * spans, [&](Tasks& tasks) {
    Rows<T> rows(voxels.channels), zeros(voxels.channels);
    typename Frustum<T>::Samples samples;
    for (int64_t task; tasks.take(task);) {
      for (int64_t z = 0; z < voxels.levels; ++z) {
        const Handful all(task / spans, z, task % spans * kHandful, voxels.cells);
        Handful some = all;
        frustum.select(some, samples);
        if (some.count < all.count) voxels.write(all, zeros);
        frustum.read(some, samples, rows);
        voxels.write(some, rows);
      }
    }
  });
}

// `bev` has one level.
template <typename T, typename Source>
void collapse(const Cpu& cpu, const Source& source, const Weight<T>& weight, const Volume& bev) {
  const int64_t spans = ceil_div(bev.cells, kHandful);
  cpu.share(bev.batch * spans, [&](Tasks& tasks) {
    Rows<T> rows(weight.channels), sums(weight.outputs);
    typename Source::Samples samples;
    for (int64_t task; tasks.take(task);) {
      const Handful all(task / spans, 0, task % spans * kHandful, bev.cells);
      sums.clear(all.count);
      for (int64_t z = 0; z < weight.levels; ++z) {
        Handful some = all;
        some.z = z;
        source.select(some, samples);
        source.read(some, samples, rows);
        add_product<T>({rows[0], rows.width, 1, weight.values + z * weight.per_level(), sums[0],
                        some.count, rows.width, sums.width, some.slot},
                       weight.vector_bytes);
      }
      bev.write(all, sums);
    }
  });
}

// The backward passes split each level of each sample into groups that may run side by side.
// There are about this many in all: enough for the cores, and few enough to each have a sum.
constexpr int64_t kGroups = 128;

// Groups for stored voxels: runs of cells.
class Runs {
 public:
  Runs(int64_t batch, int64_t cells)
      : length_(ceil_div(greater<int64_t>(batch * cells, 1), kGroups * kHandful) * kHandful),
        cells_(cells),
        per_sample(ceil_div(cells, length_)) {}

  void prepare(const Cpu&, int64_t) {}

  template <typename Visit>
  void each_handful(int64_t b, int64_t z, int64_t run, const Visit& visit) const {
    for (int64_t i = run * length_; i < lesser((run + 1) * length_, cells_); i += kHandful) {
      Handful some(b, z, i, cells_);
      visit(some);
    }
  }

 private:
  const int64_t length_, cells_;

 public:
  static constexpr int kRounds = 1;
  const int64_t per_sample;
};

// Groups for a frustum: the voxels that fall in a band of the image's columns. A voxel also reaches
// into the next band, so even and odd bands take turns, and no addition needs to be atomic.
class Bands {
 public:
  Bands(const Geometry& geometry, int64_t batch, int64_t cells)
      : geometry_(geometry),
        width_(greater<int64_t>(ceil_div((geometry.width + 1) * batch, kGroups), 4)),
        batch_(batch),
        cells_(cells),
        bands_(batch * cells),
        per_sample(ceil_div(geometry.width + 1, width_)) {}

  void prepare(const Cpu& cpu, int64_t z) {
    const int64_t spans = ceil_div(cells_, kHandful);
    cpu.each(batch_ * spans, 64, [&, per_band = 1. / width_](int64_t task) {
      const Handful all(task / spans, z, task % spans * kHandful, cells_);
      Geometry::Places at;
      geometry_.locate(all, at);
      uint8_t* const bands = &bands_[all.b * cells_ + all.cell[0]];
      DP_VECTORISE
      for (int i = 0, count = all.count; i < count; ++i) {
        const double column = int(at.u[i]) + (at.u[i] < 0 ? 0.5 : 1.5);  // floor(u) + 1.5
        bands[i] = int(at.u[i] == Geometry::kOutside ? kNone : column * per_band);
      }
    });
  }

  template <typename Visit>
  void each_handful(int64_t b, int64_t z, int64_t band, const Visit& visit) const {
    const uint8_t *first = bands_.data() + b * cells_, *end = first + cells_, *at = first;
    Handful some(b, z);
    while ((at = static_cast<const uint8_t*>(memchr(at, band, end - at)))) {
      for (; at < end && *at == band; ++at) {
        some.cell[some.count++] = at - first;
        if (some.count < kHandful) continue;
        visit(some);
        some.count = 0;
      }
    }
    if (some.count) visit(some);
  }

 private:
  static constexpr int kNone = 255;
  const Geometry geometry_;
  const int64_t width_, batch_, cells_;
  std::vector<uint8_t> bands_;  // of each cell, at one level

 public:
  static constexpr int kRounds = 2;
  const int64_t per_sample;
};

// Has each thread call work(each), where each(visit) calls visit(group, handful) on its share.
template <typename Groups, typename Work>
void share_level(const Cpu& cpu, Groups& groups, int64_t batch, int64_t z, const Work& work) {
  groups.prepare(cpu, z);
  for (int round = 0; round < Groups::kRounds; ++round) {
    const int64_t count = ceil_div(groups.per_sample - round, Groups::kRounds);
    cpu.share(batch * count, [&](Tasks& tasks) {
      work([&](const auto& visit) {
        for (int64_t task; tasks.take(task);) {
          const int64_t b = task / count, group = task % count * Groups::kRounds + round;
          groups.each_handful(b, z, group,
                              [&](Handful& some) { visit(b * groups.per_sample + group, some); });
        }
      });
    });
  }
}

template <typename T>
void sample_backward(const Cpu& cpu, const Frustum<T>& frustum, const Volume& grad) {
  Bands bands(frustum.geometry, grad.batch, grad.cells);
  for (int64_t z = 0; z < grad.levels; ++z) {
    share_level(cpu, bands, grad.batch, z, [&](const auto& each) {
      Rows<T> rows(grad.channels);
      typename Frustum<T>::Samples samples;
      each([&](int64_t, Handful& some) {
        frustum.select(some, samples);
        grad.read(some, rows);
        frustum.scatter(some, samples, rows);
      });
    });
  }
}

// `weight.values` is transposed, as [levels, outputs, channels], but `grad_weight` is not.
template <typename T, typename Source, typename Groups>
void collapse_backward(const Cpu& cpu, const Source& source, Groups groups, const Weight<T>& weight,
                       Volume grad, T* grad_weight) {
  grad.strides[1] = 0;  // every level has the map's gradient
  const int64_t size = weight.per_level(), count = grad.batch * groups.per_sample;
  std::vector<T> partials(count * size);
  for (int64_t z = 0; z < weight.levels; ++z) {
    share_level(cpu, groups, grad.batch, z, [&](const auto& each) {
      Rows<T> rows(weight.channels), upstream(weight.outputs);
      typename Source::Samples samples;
      each([&](int64_t group, Handful& some) {
        source.select(some, samples);
        source.read(some, samples, rows);
        grad.read(some, upstream);
        add_product<T>({rows[0], 1, rows.width, upstream[0], partials.data() + group * size,
                        rows.width, some.count, upstream.width},
                       weight.vector_bytes);
        rows.clear(some.count);
        add_product<T>({upstream[0], upstream.width, 1, weight.values + z * size, rows[0],
                        some.count, upstream.width, rows.width},
                       weight.vector_bytes);
        source.scatter(some, samples, rows);
      });
    });
    cpu.each(weight.channels, 8, [&](int64_t c) {
      T* const sum = grad_weight + z * size + c * weight.outputs;
      std::fill_n(sum, weight.outputs, T(0));
      for (int64_t group = 0; group < count; ++group) {
        T* const part = partials.data() + group * size + c * weight.outputs;
        DP_VECTORISE
        for (int64_t o = 0; o < weight.outputs; ++o) sum[o] += part[o], part[o] = 0;
      }
    });
  }
}

}  // namespace dp::lift
