// A tile of voxels, which is the CPU lift's unit of work, and copies between tiles and tensors.
#pragma once

#include "common/matmul.h"
#include "common/tensor.h"

namespace dp::lift {

constexpr int kTileVoxels = 96;  // 24 kB at 64 channels, so it stays in the first-level cache

// Up to kTileVoxels voxels, all at level z of sample b.
struct VoxelTile {
  static constexpr int kAllCameras = -1;
  int64_t b, z;
  int camera = kAllCameras;  // the cameras whose views of the voxels are wanted
  int count;
  int cell[kTileVoxels];  // y * nx + x, in ascending order
  int slot[kTileVoxels];  // each voxel's position in the tile before any were removed

  VoxelTile(int64_t b, int64_t z) : b(b), z(z), count(0) {}

  // A tile of the consecutive cells from `first`, up to `end` or as many as fit.
  VoxelTile(int64_t b, int64_t z, int64_t first, int64_t end)
      : b(b), z(z), count(lesser<int64_t>(end - first, kTileVoxels)) {
    for (int i = 0; i < count; ++i) cell[i] = first + i, slot[i] = i;
  }
};

inline int64_t padded(int64_t channels) { return ceil_div(channels, kPad) * kPad; }

// A matrix with one padded row of channels for each voxel of a tile. It starts as zeros.
template <typename T>
class Rows {
 public:
  explicit Rows(int64_t channels) : width(padded(channels)), lines_(kTileVoxels * width / kPad) {}

  T* operator[](int64_t row) { return reinterpret_cast<T*>(lines_.data()) + row * width; }
  void clear(int64_t rows) { std::fill_n((*this)[0], rows * width, T(0)); }

  const int64_t width;

 private:
  struct alignas(64) Line {
    T values[kPad];
  };
  std::vector<Line> lines_;
};

// A view of a tensor [B, Z, cells, C], of any floating dtype and with any strides.
struct Volume {
  void* data;
  ScalarType dtype;
  int64_t batch, levels, cells, channels, strides[4];

  explicit Volume(const Tensor& t)
      : data(t.data_ptr()),
        dtype(t.scalar_type()),
        batch(t.size(0)),
        levels(t.size(1)),
        cells(t.size(2)),
        channels(t.size(3)),
        strides{t.stride(0), t.stride(1), t.stride(2), t.stride(3)} {
    STD_TORCH_CHECK(t.dim() == 4 && cells <= INT32_MAX, "expected [B, Z, cells, C]");
  }

  template <typename T>
  void read(const VoxelTile& tile, Rows<T>& rows) const {
    copy_values(tile, rows, [](const auto& stored, T& value) { value = T(stored); });
  }

  template <typename T>
  void write(const VoxelTile& tile, Rows<T>& rows) const {
    copy_values(tile, rows, [](auto& stored, T value) { stored = value; });
  }

 private:
  template <typename T, typename Copy>
  void copy_values(const VoxelTile& tile, Rows<T>& rows, const Copy& copy) const {
    const auto with = [&](auto* full_tile) {
      auto* const level = full_tile + tile.b * strides[0] + tile.z * strides[1];
      if (strides[3] == 1) {
        for (int i = 0; i < tile.count; ++i) {
          auto* const stored = level + tile.cell[i] * strides[2];
          T* const row = rows[i];
          DP_VECTORISE
          for (int64_t c = 0; c < channels; ++c) copy(stored[c], row[c]);
        }
        return;
      }
      for (int64_t c = 0; c < channels; ++c) {
        auto* const plane = level + c * strides[3];
        for (int i = 0; i < tile.count; ++i) copy(plane[tile.cell[i] * strides[2]], rows[i][c]);
      }
    };
    dispatch_floating(dtype, [&](auto stored) { with(static_cast<decltype(stored)*>(data)); });
  }
};

}  // namespace dp::lift
