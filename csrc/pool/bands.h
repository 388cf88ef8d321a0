// Divides bev_pool's forward pass among the CPU's threads.
//
// A thread owns a band of consecutive cells, and adds only the points that fall in it. So nothing
// is atomic, and a cell's points are added in the same order however many bands there are.
#pragma once

#include <numeric>

#include "pool/binding.h"
#include "simd/launch.h"

namespace dp::pool {

constexpr int64_t kStripColumns = 16;  // a cache line of cells or depths

struct CellRange {
  int first, end;

  bool meets(CellRange other) const { return first < other.end && other.first < end; }
};

// An image is cut into strips of columns.
inline int64_t strips_in(const Problem& p) { return ceil_div(p.width, kStripColumns); }

// Work item: finds the range of the cells in each strip of one image at one depth.
struct FindRanges {
  Problem p;
  CellRange* ranges;  // [B, N, strips, D]

  void operator()(int64_t plane) const {
    const int64_t image = plane / p.depths, d = plane % p.depths, strips = strips_in(p);
    const unsigned count = p.cell_count;
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t u = strip * kStripColumns, columns = lesser(p.width - u, kStripColumns);
      const int* cells = static_cast<const int*>(p.cells.data) + plane * p.height * p.width + u;
      // A negative cell is too large for the unsigned minimum, and too small for the maximum.
      unsigned low = count;
      int high = -1;
      const auto scan = [&](const int* cells, auto given) {
        const int64_t columns = given;
        unsigned lows[kStripColumns];
        int highs[kStripColumns];
        std::fill_n(lows, kStripColumns, low), std::fill_n(highs, kStripColumns, high);
        for (int64_t v = 0; v < p.height; ++v, cells += p.width) {
          DP_VECTORISE
          for (int64_t i = 0; i < columns; ++i) {
            lows[i] = lesser<unsigned>(lows[i], cells[i]), highs[i] = greater(highs[i], cells[i]);
          }
        }
        DP_VECTORISE
        for (int i = 0; i < kStripColumns; ++i) {
          low = lesser(low, lows[i]), high = greater(high, highs[i]);
        }
      };
      // A short last strip borrows columns from the one before it, which only widens its range.
      constexpr std::integral_constant<int64_t, kStripColumns> kFull;
      p.width >= kFull ? scan(cells + columns - kFull, kFull) : scan(cells, columns);
      const int first = low, end = lesser(high, p.cell_count - 1) + 1;
      ranges[(image * strips + strip) * p.depths + d] = {first, end};
    }
  }
};

class Bands {
 public:
  Bands(const Cpu& cpu, const Problem& p, int64_t threads)
      : per_sample(threads / std::gcd(threads, p.batch)),
        ranges_per_sample_(p.cameras * strips_in(p) * p.depths),
        ranges_(p.batch * ranges_per_sample_) {
    const int64_t planes = p.batch * p.cameras * p.depths;
    cpu.each(planes, ceil_div(planes, threads), FindRanges{p, ranges_.data()});
    for (int64_t b = 0; b < p.batch; ++b) divide(p, b);
  }

  CellRange band(int64_t task) const { return bands_[task]; }
  const CellRange* ranges(int64_t b) const { return ranges_.data() + b * ranges_per_sample_; }

  const int64_t per_sample;

 private:
  // Appends the bands of sample b, which hold about equal work.
  void divide(const Problem& p, int64_t b) {
    constexpr int64_t kBins = 256;
    constexpr double kPointsPerCell = 4;  // clearing a cell takes as long as adding so many points
    const int64_t bin_cells = ceil_div(p.cell_count, kBins);
    std::vector<double> work(ceil_div(p.cell_count, bin_cells), kPointsPerCell * bin_cells);
    for (int64_t i = 0; per_sample > 1 && i < ranges_per_sample_; ++i) {
      const CellRange range = ranges(b)[i];
      if (range.first >= range.end) continue;
      const int middle = range.first + (range.end - range.first) / 2;
      work[middle / int(bin_cells)] += kStripColumns * p.height;
    }
    std::partial_sum(work.begin(), work.end(), work.begin());
    int first = 0;
    for (int64_t k = 1; k <= per_sample; ++k) {
      const auto bin = std::lower_bound(work.begin(), work.end(), work.back() * k / per_sample);
      const int end = lesser<int64_t>((bin - work.begin() + 1) * bin_cells, p.cell_count);
      bands_.push_back({first, k == per_sample ? p.cell_count : end});
      first = end;
    }
  }

  const int64_t ranges_per_sample_;
  std::vector<CellRange> ranges_, bands_;
};

}  // namespace dp::pool
