// bev_pool's passes on the CPU. A thread copies a strip of image columns into its cache, so that
// each column is contiguous, and then runs pool/pool.h on each.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.
#include "simd/channels.h"
//
#include "pool/pool.h"
#include "simd/copy.h"

namespace dp::pool::DP_ISA_NAME {

template <typename Stored>
class Strip {
 public:
  using Real = Widened<Stored>;

  explicit Strip(const Problem& p)
      : p_(p),
        // A spare cache line keeps the columns from falling into the same cache sets.
        per_column_(round_up(p.depths * p.height, 16) + 16),
        per_pixel_(round_up(p.channels, kLanes<Real>)),
        features_(kStripColumns * (p.height + 1) * per_pixel_ * sizeof(Real)),
        depth_(kStripColumns * per_column_ * sizeof(Real)),
        cells_(kStripColumns * per_column_ * sizeof(int)) {
    std::fill_n(cells_.as<int>(), kStripColumns * per_column_, -1);  // `scatter` looks ahead
  }

  // Copies the features of strip `index` of sample b, counting through its cameras.
  void open(int64_t b, int64_t index) {
    b_ = b, camera_ = index / strips_in(p_), u_ = index % strips_in(p_) * kStripColumns;
    columns = lesser(p_.width - u_, kStripColumns);
    const Images& from = p_.features;
    copy_block(start<const Stored>(from), features_.as<Real>(),
               {columns, from.per_column, (p_.height + 1) * per_pixel_},
               {p_.height, from.per_row, per_pixel_}, {p_.channels, from.per_plane, 1});
  }

  // Copies its points at the depths from `first` up to `end`.
  void read_points(int64_t first, int64_t end) {
    read<Stored>(p_.depth, depth_.as<Real>(), first, end);
    read<int>(p_.cells, cells_.as<int>(), first, end);
  }

  // Copies what has replaced the weights of its points to the contiguous tensor `to`.
  void write_weights(const Images& to) const {
    copy_block(depth_.as<const Real>(), start<Stored>(to), {p_.height, 1, to.per_row},
               {p_.depths, p_.height, to.per_plane}, {columns, per_column_, 1});
  }

  DP_INLINE Column<Real> column(int64_t i) const {
    return {features_.as<Real>() + i * (p_.height + 1) * per_pixel_,
            per_pixel_,
            p_.channels,
            {depth_.as<Real>() + i * per_column_, p_.height, 1},
            {cells_.as<int>() + i * per_column_, p_.height, 1},
            int(p_.depths),
            int(p_.height)};
  }

  Real* weights(int64_t i) const { return depth_.as<Real>() + i * per_column_; }

  template <typename T>
  T* start(const Images& images) const {
    return images.column<T>(b_, camera_, u_);
  }

  int64_t columns = 0;

 private:
  template <typename From, typename To>
  void read(const Images& from, To* to, int64_t first, int64_t end) const {
    copy_block(start<const From>(from) + first * from.per_plane, to + first * p_.height,
               {columns, from.per_column, per_column_}, {end - first, from.per_plane, p_.height},
               {p_.height, from.per_row, 1});
  }

  const Problem p_;
  const int64_t per_column_, per_pixel_;
  const simd::Scratch features_, depth_, cells_;
  int64_t b_ = 0, camera_ = 0, u_ = 0;
};

template <typename Real>
[[gnu::flatten]] void scatter_column(const Column<Real> column, const CellRange* ranges, int first,
                                     int end, CellRange band, Real* voxels) {
  for (int d = first; d < end; ++d) {
    if (ranges[d].meets(band))
      scatter(column, d, band.first, band.end, Sums<Real>{voxels, nullptr}, 0);
  }
}

// A task is one band of one sample.
inline void forward(const Problem& p, const Bands& bands, void* sums, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using Real = Widened<decltype(stored)>;
    Strip<decltype(stored)> strip(p);
    for (int64_t task; tasks.take(task);) {
      const int64_t b = task / bands.per_sample;
      const CellRange band = bands.band(task);
      Real* const voxels = static_cast<Real*>(sums) + b * p.cell_count * p.channels;
      std::fill(voxels + band.first * p.channels, voxels + band.end * p.channels, Real(0));
      for (int64_t index = 0; index < p.cameras * strips_in(p); ++index) {
        const CellRange* ranges = bands.ranges(b) + index * p.depths;
        int first = 0, end = p.depths;
        while (first < end && !ranges[first].meets(band)) ++first;
        while (first < end && !ranges[end - 1].meets(band)) --end;
        if (first == end) continue;
        strip.open(b, index);
        strip.read_points(first, end);
        for (int64_t i = 0; i < strip.columns; ++i) {
          scatter_column(strip.column(i), ranges, first, end, band, voxels);
        }
      }
    }
  });
}

template <typename Real, typename Stored>
[[gnu::flatten]] void gather_column(const Column<Real> column, const Stored* grad, int cell_count,
                                    Stored* grad_features, int64_t per_row, Real* grad_depth) {
  for (int v = 0; v < column.height; ++v) {
    gather(column, v, grad, cell_count, grad_features + v * per_row,
           {grad_depth, column.height, 1});
  }
}

// A task is one strip.
inline void backward(const Problem& p, const void* grad, const Images& grad_features,
                     const Images& grad_depth, Tasks& tasks) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    Strip<Stored> strip(p);
    std::vector<Widened<Stored>> dots(p.depths * p.height);
    const int64_t per_sample = p.cameras * strips_in(p);
    for (int64_t task; tasks.take(task);) {
      const int64_t b = task / per_sample;
      strip.open(b, task % per_sample);
      strip.read_points(0, p.depths);
      for (int64_t i = 0; i < strip.columns; ++i) {
        gather_column(strip.column(i),
                      static_cast<const Stored*>(grad) + b * p.cell_count * p.channels,
                      p.cell_count,
                      strip.template start<Stored>(grad_features) + i * grad_features.per_column,
                      grad_features.per_row, dots.data());
        std::copy(dots.begin(), dots.end(), strip.weights(i));
      }
      strip.write_weights(grad_depth);
    }
  });
}

}  // namespace dp::pool::DP_ISA_NAME
