// The lift's forward and backward passes on the CPU. Voxels are computed one tile at a time, so
// they stay in one core's cache. No result depends on the number of threads.
//
// The passes take their voxels from a source: a `Frustum` samples them, and `StoredVoxels` reads
// them from a tensor.
#pragma once

#include <cstring>

#include "common/cpu.h"
#include "lift/frustum.h"

namespace dp::lift {

template <typename T>
struct StoredVoxels {
  Volume voxels;
  std::optional<Volume> grad;

  struct Samples {};
  void select(VoxelTile&, Samples&) const {}
  void read(const VoxelTile& tile, const Samples&, Rows<T>& rows) const { voxels.read(tile, rows); }
  void scatter(const VoxelTile& tile, const Samples&, Rows<T>& rows) const {
    grad->write(tile, rows);
  }
};

template <typename T>
struct Weight {
  const T* values;  // [levels, channels, outputs], both padded
  int64_t levels, channels, outputs, vector_bytes;

  int64_t per_level() const { return channels * outputs; }
};

// Samples every voxel from the frustum, and writes it to `voxels`.
template <typename T>
void sample(const Cpu& cpu, const Frustum<T>& frustum, const Volume& voxels) {
  const int64_t tiles = ceil_div(voxels.cells, kTileVoxels);
  cpu.share(voxels.batch * tiles, [&](Tasks& tasks) {
    Rows<T> rows(voxels.channels), zeros(voxels.channels);
    typename Frustum<T>::Samples samples;
    for (int64_t task; tasks.take(task);) {
      for (int64_t z = 0; z < voxels.levels; ++z) {
        const VoxelTile full_tile(task / tiles, z, task % tiles * kTileVoxels, voxels.cells);
        VoxelTile tile = full_tile;
        frustum.select(tile, samples);
        if (tile.count < full_tile.count) voxels.write(full_tile, zeros);
        frustum.read(tile, samples, rows);
        voxels.write(tile, rows);
      }
    }
  });
}

// Multiplies each column of voxels by the weight. The result `bev` is a volume with one level.
template <typename T, typename Source>
void collapse(const Cpu& cpu, const Source& source, const Weight<T>& weight, const Volume& bev) {
  const int64_t tiles = ceil_div(bev.cells, kTileVoxels);
  cpu.share(bev.batch * tiles, [&](Tasks& tasks) {
    Rows<T> rows(weight.channels), sums(weight.outputs);
    typename Source::Samples samples;
    for (int64_t task; tasks.take(task);) {
      const VoxelTile full_tile(task / tiles, 0, task % tiles * kTileVoxels, bev.cells);
      sums.clear(full_tile.count);
      for (int64_t z = 0; z < weight.levels; ++z) {
        VoxelTile tile = full_tile;
        tile.z = z;
        source.select(tile, samples);
        source.read(tile, samples, rows);
        add_product<T>({rows[0], rows.width, 1, weight.values + z * weight.per_level(), sums[0],
                        tile.count, rows.width, sums.width, tile.slot},
                       weight.vector_bytes);
      }
      bev.write(full_tile, sums);
    }
  });
}

// The backward passes split each level of each sample into groups of voxels that threads can
// process in parallel. There are about this many groups in all: enough to occupy the cores, and few
// enough for each to have its own partial sum of the weight's gradient.
constexpr int64_t kGroups = 128;

// Groups stored voxels into ranges of consecutive cells.
class CellRanges {
 public:
  CellRanges(int64_t batch, int64_t cells)
      : length_(ceil_div(greater<int64_t>(batch * cells, 1), kGroups * kTileVoxels) * kTileVoxels),
        cells_(cells),
        per_sample(ceil_div(cells, length_)) {}

  void prepare(const Cpu&, int64_t) {}

  template <typename Visit>
  void each_tile(int64_t b, int64_t z, int64_t run, const Visit& visit) const {
    for (int64_t i = run * length_; i < lesser((run + 1) * length_, cells_); i += kTileVoxels) {
      VoxelTile tile(b, z, i, cells_);
      visit(tile);
    }
  }

 private:
  const int64_t length_, cells_;

 public:
  static constexpr int kRounds = 1;
  const int64_t per_sample;
};

// Groups the voxels that each camera sees by the band of image columns into which they project. A
// voxel also touches pixels of the next band, so the even bands run first and then the odd ones,
// and no addition needs to be atomic.
class ColumnBands {
 public:
  ColumnBands(const Geometry& geometry, int64_t batch, int64_t cells)
      : geometry_(geometry),
        images_(batch * geometry.cameras),
        width_(greater<int64_t>(ceil_div((geometry.width + 1) * images_, kGroups), 4)),
        per_image_(ceil_div(geometry.width + 1, width_)),
        cells_(cells),
        bands_(images_ * cells),
        per_sample(per_image_ * geometry.cameras) {}

  void prepare(const Cpu& cpu, int64_t z) {
    const int64_t tiles = ceil_div(cells_, kTileVoxels), cameras = geometry_.cameras;
    cpu.each(images_ * tiles, 64, [&, inv_width = 1. / width_](int64_t task) {
      const int64_t image = task / tiles;
      const VoxelTile full_tile(image / cameras, z, task % tiles * kTileVoxels, cells_);
      Geometry::Coordinates at;
      if (geometry_.project(full_tile, image % cameras, at)) geometry_.find_bins(full_tile, at);
      uint8_t* const bands = &bands_[image * cells_ + full_tile.cell[0]];
      DP_VECTORISE
      for (int i = 0, count = full_tile.count; i < count; ++i) {
        const double column = int(at.u[i]) + (at.u[i] < 0 ? 0.5 : 1.5);  // floor(u) + 1.5
        bands[i] = int(at.u[i] == Geometry::kOutside ? kNone : column * inv_width);
      }
    });
  }

  template <typename Visit>
  void each_tile(int64_t b, int64_t z, int64_t group, const Visit& visit) const {
    VoxelTile tile(b, z);
    tile.camera = group / per_image_;
    const int band = group % per_image_;
    const uint8_t* const first = bands_.data() + (b * geometry_.cameras + tile.camera) * cells_;
    const uint8_t *end = first + cells_, *at = first;
    while ((at = static_cast<const uint8_t*>(memchr(at, band, end - at)))) {
      for (; at < end && *at == band; ++at) {
        tile.cell[tile.count++] = at - first;
        if (tile.count < kTileVoxels) continue;
        visit(tile);
        tile.count = 0;
      }
    }
    if (tile.count) visit(tile);
  }

 private:
  static constexpr int kNone = 255;
  const Geometry geometry_;
  const int64_t images_, width_, per_image_, cells_;
  std::vector<uint8_t> bands_;  // the band of each cell in each image, at the current level

 public:
  static constexpr int kRounds = 2;
  const int64_t per_sample;
};

// Processes level z in parallel. Each thread calls work(each) once per round. Calling each(visit)
// there calls visit(group, tile) for all the tiles of the groups that the thread takes.
template <typename Groups, typename Work>
void parallel_for_level(const Cpu& cpu, Groups& groups, int64_t batch, int64_t z,
                        const Work& work) {
  groups.prepare(cpu, z);
  for (int round = 0; round < Groups::kRounds; ++round) {
    const int64_t count = ceil_div(groups.per_sample - round, Groups::kRounds);
    cpu.share(batch * count, [&](Tasks& tasks) {
      work([&](const auto& visit) {
        for (int64_t task; tasks.take(task);) {
          const int64_t b = task / count, group = task % count * Groups::kRounds + round;
          groups.each_tile(b, z, group,
                           [&](VoxelTile& tile) { visit(b * groups.per_sample + group, tile); });
        }
      });
    });
  }
}

template <typename T>
void sample_backward(const Cpu& cpu, const Frustum<T>& frustum, const Volume& grad) {
  ColumnBands bands(frustum.geometry, grad.batch, grad.cells);
  for (int64_t z = 0; z < grad.levels; ++z) {
    parallel_for_level(cpu, bands, grad.batch, z, [&](const auto& each) {
      Rows<T> rows(grad.channels);
      typename Frustum<T>::Samples samples;
      each([&](int64_t, VoxelTile& tile) {
        frustum.select(tile, samples);
        grad.read(tile, rows);
        frustum.scatter(tile, samples, rows);
      });
    });
  }
}

// The backward pass of `collapse`. `weight.values` is transposed, as [levels, outputs, channels],
// but `grad_weight` is not.
template <typename T, typename Source, typename Groups>
void collapse_backward(const Cpu& cpu, const Source& source, Groups groups, const Weight<T>& weight,
                       Volume grad, T* grad_weight) {
  grad.strides[1] = 0;  // the BEV map's gradient applies to every level
  const int64_t size = weight.per_level(), count = grad.batch * groups.per_sample;
  std::vector<T> partials(count * size);
  for (int64_t z = 0; z < weight.levels; ++z) {
    parallel_for_level(cpu, groups, grad.batch, z, [&](const auto& each) {
      Rows<T> rows(weight.channels), upstream(weight.outputs);
      typename Source::Samples samples;
      each([&](int64_t group, VoxelTile& tile) {
        source.select(tile, samples);
        source.read(tile, samples, rows);
        grad.read(tile, upstream);
        add_product<T>({rows[0], 1, rows.width, upstream[0], partials.data() + group * size,
                        rows.width, tile.count, upstream.width},
                       weight.vector_bytes);
        rows.clear(tile.count);
        add_product<T>({upstream[0], upstream.width, 1, weight.values + z * size, rows[0],
                        tile.count, upstream.width, rows.width},
                       weight.vector_bytes);
        source.scatter(tile, samples, rows);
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
