// The forward pass of a deformable convolution, on one CPU thread.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::deform_conv::DP_ISA_NAME {

constexpr int64_t kDepth = 256;  // the most columns that are made at once
// Rows that are a power of two apart would compete for a few sets of the L1 cache.
constexpr int64_t kColumnStride = kDepth + kPad;

// Up to kPanel of one group's outputs.
template <typename Real>
struct Panel {
  int64_t first, count, width;  // `width` includes the padding
  Real* weights;

  Panel(const Problem& p, const Forward& f, int64_t group, int64_t panel)
      : first(group * p.group_outputs() + panel * kPanel),
        count(lesser(p.group_outputs() - panel * kPanel, kPanel)),
        width(round_up(count, kPad)),
        weights(static_cast<Real*>(f.weights) +
                (group * round_up(p.group_outputs(), kPad) + panel * kPanel) * p.depth()) {}
};

// A task is one panel of one group.
template <typename Real>
void pack_weights(const Problem& p, const Forward& f, int64_t task) {
  const Panel<Real> panel(p, f, task / p.panels(), task % p.panels());
  if (panel.count < panel.width) std::fill_n(panel.weights, p.depth() * panel.width, Real(0));
  const int64_t* strides = p.weight.strides;
  copy_block(p.weight.at<const Real>(panel.first, 0, 0), panel.weights,
             {p.taps(), strides[2], p.group_channels() * panel.width},
             {p.group_channels(), strides[1], panel.width}, {panel.count, strides[0], 1});
}

// A task is kTile pixels of one sample's input.
template <typename Real>
void pack_rows(const Problem& p, const Forward& f, int64_t task) {
  const int64_t per_sample = ceil_div(p.input_pixels(), kTile);
  const int64_t sample = task / per_sample;
  const int64_t first = task % per_sample * kTile;
  Real* rows = static_cast<Real*>(f.rows) + (sample * p.input_pixels() + first) * p.channels;
  copy_matrix(p.input.at<const Real>(f.first_sample + sample, 0, first), rows,
              {lesser(p.input_pixels() - first, kTile), p.input.strides[2], p.channels},
              {p.channels, p.input.strides[1], 1});
}

// Makes a group's columns from `start` up to `end`. They are ordered by tap and then by channel.
template <typename Real>
[[gnu::flatten]] void make_columns(const Problem& p, Tile<Real>& tile, const Real* rows,
                                   int64_t group, int64_t start, int64_t end, Real* columns) {
  const int64_t stride = p.channels, size = tile.size;
  for (int64_t at = start, run; at < end; at += run) {
    const int64_t channel = group * p.group_channels() + at % p.group_channels();
    run = lesser(p.run_from(channel), end - at);
    tile.template locate<false>(at / p.group_channels(), channel);
    for (int64_t i = 0; i < size; ++i) {
      const auto sample = tile.samples[i];
      Real* column = columns + i * kColumnStride + at - start;
      each_block<Real, kShortBlock>(run, [&](auto zeros, int64_t first, int count) {
        const Real* from = rows + channel + first;
        const auto corners = Corners<decltype(zeros)>::load(sample, from, stride, count);
        corners.blend(sample).store(column + first, count);
      });
    }
  }
}

// Computes one group's outputs in a tile of sample b. `sums` has [kTile, width] for each panel.
template <typename Real>
void convolve_group(const Problem& p, const Forward& f, Tile<Real>& tile, int64_t b, int64_t group,
                    Real* columns, Real* sums) {
  const auto each_panel = [&](const auto& body) {
    for (int64_t i = 0; i < p.panels(); ++i) {
      body(Panel<Real>(p, f, group, i), sums + i * kTile * kPanel);
    }
  };
  each_panel([&](const Panel<Real>& panel, Real* totals) {
    std::fill_n(totals, tile.size * panel.width, Real(0));
    for (int64_t i = 0; f.bias && i < tile.size; ++i) {
      std::copy_n(static_cast<const Real*>(f.bias) + panel.first, panel.count,
                  totals + i * panel.width);
    }
  });
  const Real* rows =
      static_cast<Real*>(f.rows) + (b - f.first_sample) * p.input_pixels() * p.channels;
  for (int64_t start = 0; start < p.depth(); start += kDepth) {
    const int64_t depth = lesser(p.depth() - start, kDepth);
    make_columns(p, tile, rows, group, start, start + depth, columns);
    each_panel([&](const Panel<Real>& panel, Real* totals) {
      const Real* weights = panel.weights + start * panel.width;
      add_product<Real>({columns, kColumnStride, 1, weights, totals, tile.size, depth, panel.width},
                        kVectorBytes);
    });
  }
  each_panel([&](const Panel<Real>& panel, const Real* totals) {
    copy_matrix(totals, p.result.at<Real>(b, panel.first, tile.first),
                {tile.size, panel.width, p.result.strides[2]},
                {panel.count, 1, p.result.strides[1]});
  });
}

// A task is one tile of one sample.
template <typename Real>
void convolve(const Problem& p, const Forward& f, Tasks& tasks) {
  const simd::Scratch columns(kTile * kColumnStride * sizeof(Real));
  const simd::Scratch sums(p.panels() * kTile * kPanel * sizeof(Real));
  for (int64_t task; tasks.take(task);) {
    const int64_t b = f.first_sample + task / p.tiles();
    Tile<Real> tile(p, b, task % p.tiles());
    for (int64_t group = 0; group < p.groups; ++group) {
      convolve_group(p, f, tile, b, group, columns.as<Real>(), sums.as<Real>());
    }
  }
}

}  // namespace dp::deform_conv::DP_ISA_NAME
