// One block of channels at a sample's four pixels, on the CPU and the GPU.
//
// This header is compiled once for each instruction set, and for CUDA, after the device's
// `Channels` and `Sums`: see simd/for_each_isa.h and common/channels.cuh.

namespace dp::deformable::DP_ISA_NAME {

// `Block` is a type of `Channels`. The functions take a sample's rows and scales as `row(k)` and
// `scale(k)`, where row -1 is outside the map. Rows are `stride` values apart. With
// `kSpareRow`, row -1 is in memory too, where it holds zeros or takes what is to be discarded.
template <typename Block, bool kSpareRow = false>
struct Corners {
  Block pixels[4];

  template <typename Stored, typename AnySample>
  static DP_INLINE Corners load(const AnySample& sample, const Stored* rows, int64_t stride,
                                int count) {
    Corners corners;
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int row = sample.row(k);
      const Stored* from = rows + row * stride;
      corners.pixels[k] =
          kSpareRow ? Block::load(from, count) : Block::load_if(row >= 0, from, count);
    }
    return corners;
  }

  template <typename AnySample>
  DP_INLINE Block blend(const AnySample& sample) const {
    return pixels[0] * sample.scale(0) + pixels[1] * sample.scale(1) + pixels[2] * sample.scale(2) +
           pixels[3] * sample.scale(3);
  }
};

// Adds each pixel's share of `grad` to its row of `sums`, whose row 0 is at `offset`.
template <bool kSpareRow = false, typename AnySample, typename Block, typename AnySums>
DP_INLINE void scatter(const AnySample& sample, const Block& grad, const AnySums& sums,
                       int64_t offset, int64_t stride, int count) {
  DP_UNROLL
  for (int k = 0; k < 4; ++k) {
    const int row = sample.row(k);
    const int64_t at = offset + row * stride;
    const Block share = grad * sample.scale(k);
    kSpareRow ? sums.add(at, share, count) : sums.add_if(row >= 0, at, share, count);
  }
}

// The rows and scales of up to kCount samples, which a CPU finds across its SIMD lanes.
template <typename Real, int kCount>
struct Located {
  int rows[4][kCount];
  Real scales[4][kCount];
  Real right[kCount], down[kCount];
  Real dots[kCount][4];  // of each pixel with the gradient of the sample

  struct One {
    const Located& all;
    int i;

    DP_INLINE int row(int k) const { return all.rows[k][i]; }
    DP_INLINE Real scale(int k) const { return all.scales[k][i]; }
  };

  DP_INLINE One operator[](int i) const { return {*this, i}; }

  template <bool kBackward>
  DP_INLINE void set(int64_t i, const Sample<Real>& sample) {
    DP_UNROLL
    for (int k = 0; k < 4; ++k) {
      rows[k][i] = sample.row(k);
      scales[k][i] = sample.scale(k);
      if (kBackward) dots[i][k] = 0;
    }
    if (kBackward) {
      right[i] = sample.x.above;
      down[i] = sample.y.above;
    }
  }
};

}  // namespace dp::deformable::DP_ISA_NAME
