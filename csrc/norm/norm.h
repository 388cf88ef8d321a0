// Group normalisation and SiLU on the CPU. dp_kernels/triton/norm_kernels.py is the GPU's version.
//
// Each direction has three passes. The first sums each channel of each tile, the second reduces
// those sums by group in float64, and the third writes the result.
//
// Each value becomes z = (x - center) * gain + offset, with its channel's coefficients. The centre
// is the group's mean less the channel's input bias, rounded to T, and its rounding error goes into
// the offset. A mean that is far larger than the standard deviation therefore costs no accuracy.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

#include "simd/vector.h"
//
#include "norm/tiles.h"

namespace dp::norm::DP_ISA_NAME {

template <typename V>
DP_INLINE V sigmoid(V z) {
  return 1 / (1 + exp2(z * LaneOf<V>(-M_LOG2E)));
}

// What the forward and the backward share: the partial sums, and one slab's coefficients.
template <typename Stored, bool channels_first>
class Pass {
 public:
  using T = Widened<Stored>;
  using V = Vec<T>;
  using TileType = Tile<T, channels_first>;

  Pass(const Problem& problem, const Layout& summed) : p(problem), summed(summed) {
    std::fill_n(center, 3 * layout.padded_channels, 0);
  }

  const Problem& p;
  const Layout layout = p.layout;
  const Layout summed;  // The layout of the first two passes.

 protected:
  T* partial(int64_t slab, int64_t tile, int64_t which) const {
    const int64_t row = (slab * summed.tiles + tile) * Problem::kPartials + which;
    return static_cast<T*>(p.partials) + row * summed.padded_channels;
  }

  // Returns one statistic of a slab's channels.
  T* statistic(int64_t slab, Statistic which) const {
    return static_cast<T*>(p.stats) + (which * layout.slabs + slab) * layout.channels;
  }

  // Stores the sums of a and of a * b over each channel of a tile as its first two partial sums.
  // terms_of(c) returns the function that `Strip::sum` takes, for the strips at channel c.
  template <typename TermsOf>
  DP_INLINE void sum_tile(const TileType& tile, const TermsOf& terms_of) const {
    T *sums = partial(tile.slab, tile.number, 0), *products = partial(tile.slab, tile.number, 1);
    tile.clear(sums), tile.clear(products);
    tile.for_each_strip(kSumPixels, [&](const Strip<T>& strip, int64_t c) {
      const auto [sum, product] = strip.sum(terms_of(c));
      tile.add_to(sums, c, sum), tile.add_to(products, c, product);
    });
  }

  // Copies the coefficients of a slab's channels to padded rows, unless they are the current ones.
  void select_slab(int64_t slab) {
    if (slab == selected) return;
    selected = slab;
    for (int64_t c = 0; c < layout.channels; c += kLanes<T>) {
      const int64_t count = lesser(kLanes<T>, layout.channels - c);
      store(center + c, load(statistic(slab, kCenter) + c, count), count);
      store(gain + c, load(statistic(slab, kGain) + c, count), count);
      store(offset + c, load(statistic(slab, kOffset) + c, count), count);
    }
  }

  const Stored* const x = static_cast<const Stored*>(p.x);
  const int64_t groups = layout.channels / layout.group_channels;  // In one slab.
  const simd::Scratch memory{3 * layout.padded_channels * sizeof(T)};
  T* const center = memory.template as<T>();
  T *const gain = center + layout.padded_channels, *const offset = gain + layout.padded_channels;

 private:
  int64_t selected = -1;
};

template <typename Stored, bool channels_first, bool silu>
class Forward : public Pass<Stored, channels_first> {
  using Base = Pass<Stored, channels_first>;
  using Base::center, Base::gain, Base::groups, Base::offset, Base::p, Base::partial;
  using Base::statistic;
  using typename Base::T, typename Base::TileType, typename Base::V;

 public:
  using Base::layout, Base::summed;

  explicit Forward(const Problem& problem) : Base(problem, problem.layout_for_statistics()) {}

  // Sums each channel's differences from a pivot, and their squares. The pivot is the mean of the
  // tile's first eighth, which is within three of the tile's standard deviations of its whole mean.
  // So little cancels in the variance, whatever the data.
  [[gnu::flatten]] void sum(int64_t slab, int64_t number) const {
    const Stored* x = Base::x;
    const TileType tile{summed, slab, number}, head{summed, slab, number, ceil_div(tile.count, 8)};
    T* pivot = partial(slab, number, 2);
    head.clear(pivot);
    const T share = T(1) / head.count;
    head.for_each_strip(kSumPixels, [&](const Strip<T>& strip, int64_t c) {
      const auto values = [=](int64_t i, int64_t n) { return std::pair(load(x + i, n), V{}); };
      head.add_to(pivot, c, strip.sum(values).first * share);
    });
    Base::sum_tile(tile, [&](int64_t c) {
      return
          [x, ahead = p.prefetch_distance, origin = tile.per_lane(pivot, c)](int64_t i, int64_t n) {
            prefetch(x + i, ahead);
            const V difference = load(x + i, n) - origin;
            return std::pair(difference, difference);
          };
    });
  }

  // Stores the statistics of a slab's channels.
  void reduce(int64_t slab) const {
    const T* input_bias = static_cast<const T*>(p.input_bias);
    if (input_bias) {
      input_bias += slab * layout.channels;
      reduce_groups(slab, [=](int64_t c) { return double(input_bias[c]); });
      store_centered_sums(slab);
    } else {
      reduce_groups(slab, [](int64_t) { return 0.; });
      std::fill_n(statistic(slab, kCenteredSum), layout.channels, 0);
    }
    store_coefficients(slab);
  }

  [[gnu::flatten]] void write(int64_t slab, int64_t number) {
    Base::select_slab(slab);
    const TileType tile{layout, slab, number};
    const Stored* x = Base::x;
    Stored* y = static_cast<Stored*>(p.y);
    // A small slab is still in the cache, so the time can go to loading the next one.
    const int64_t ahead = p.prefetch_distance, size = layout.channels * layout.pixels;
    const int64_t x_ahead = ahead && size <= 1 << 16 ? size : ahead;
    tile.for_each_strip(kWritePixels, [&](const Strip<T>& strip, int64_t c) {
      const V m = tile.per_lane(center, c), a = tile.per_lane(gain, c);
      const V b = tile.per_lane(offset, c);
      strip.for_each([=](int64_t i, int64_t n) {
        prefetch(x + i, x_ahead), prefetch(y + i, ahead);
        const V z = (load(x + i, n) - m) * a + b;
        store(y + i, silu ? z * sigmoid(z) : z, n);
      });
    });
  }

 private:
  // Stores each channel's centre, mean error and rstd, where bias_of(c) is its input bias.
  template <typename BiasOf>
  void reduce_groups(int64_t slab, const BiasOf& bias_of) const {
    T* centers = statistic(slab, kCenter);
    T* mean_errors = statistic(slab, kMeanError);
    T* rstds = statistic(slab, kRstd);
    const int64_t width = layout.group_channels;
    for (int64_t g = 0; g < groups; ++g) {
      const auto [mean, variance] = moments(slab, g, bias_of);
      const T rstd = 1 / std::sqrt(variance + p.eps);
      for (int64_t c = g * width; c < (g + 1) * width; ++c) {
        const double exact = mean - bias_of(c);
        const T rounded = exact;
        centers[c] = rounded;
        mean_errors[c] = exact - rounded;
        rstds[c] = rstd;
      }
    }
  }

  // Moves the sums of group g to its first pivot, and returns its mean and variance.
  template <typename BiasOf>
  std::pair<double, double> moments(int64_t slab, int64_t g, const BiasOf& bias_of) const {
    const int64_t width = summed.group_channels;
    const double origin = partial(slab, 0, 2)[g * width] + bias_of(g * width);
    double total = 0;
    double squares = 0;
    for (int64_t tile = 0; tile < summed.tiles; ++tile) {
      const T* sum = partial(slab, tile, 0);
      const T* square = partial(slab, tile, 1);
      const T* pivot = partial(slab, tile, 2);
      const double count = summed.pixels_in(tile);
      for (int64_t c = g * width; c < (g + 1) * width; ++c) {
        const double shift = pivot[c] - (origin - bias_of(c));
        const double moved = sum[c] + count * shift;
        total += moved;
        squares += square[c] + shift * (sum[c] + moved);
      }
    }
    const double per_value = 1 / double(width * summed.pixels);
    const double mean = total * per_value;
    return {origin + mean, greater(0., squares * per_value - mean * mean)};
  }

  // Stores each channel's gain and offset.
  void store_coefficients(int64_t slab) const {
    const T* weight = static_cast<const T*>(p.weight) + slab * layout.channels;
    const T* bias = static_cast<const T*>(p.bias) + slab * layout.channels;
    for (int64_t c = 0; c < layout.channels; c += kLanes<T>) {
      const int64_t count = lesser(kLanes<T>, layout.channels - c);
      const V scaled = load(statistic(slab, kRstd) + c, count) * load(weight + c, count);
      const V mean_error = load(statistic(slab, kMeanError) + c, count);
      store(statistic(slab, kGain) + c, scaled, count);
      store(statistic(slab, kOffset) + c, load(bias + c, count) - mean_error * scaled, count);
    }
  }

  // Stores each channel's sum of x - center. The partial sums must be those of single channels.
  void store_centered_sums(int64_t slab) const {
    const T* centers = statistic(slab, kCenter);
    T* centered_sums = statistic(slab, kCenteredSum);
    for (int64_t c = 0; c < layout.channels; ++c) {
      double total = 0;
      for (int64_t tile = 0; tile < layout.tiles; ++tile) {
        const double shift = double(partial(slab, tile, 2)[c]) - centers[c];
        total += partial(slab, tile, 0)[c] + layout.pixels_in(tile) * shift;
      }
      centered_sums[c] = total;
    }
  }
};

template <typename Stored, bool channels_first, bool silu>
class Backward : public Pass<Stored, channels_first> {
  using Base = Pass<Stored, channels_first>;
  using Base::center, Base::gain, Base::groups, Base::offset, Base::p, Base::partial;
  using Base::statistic;
  using typename Base::T, typename Base::TileType, typename Base::V;

 public:
  using Base::layout;

  explicit Backward(const Problem& problem) : Base(problem, problem.layout) {
    std::fill_n(slope, 2 * layout.padded_channels, 0);
  }

  // Sums the gradient of z, and its product with x - center.
  [[gnu::flatten]] void sum(int64_t slab, int64_t number) {
    Base::select_slab(slab);
    Base::sum_tile(TileType{layout, slab, number}, [&](int64_t c) { return grad_and_centered(c); });
  }

  // Stores the gradients of the parameters, and each group's terms.
  void reduce(int64_t slab) const {
    const int64_t width = layout.group_channels, first = slab * layout.channels;
    const T* weight = static_cast<const T*>(p.weight) + first;
    T* grad_weight = static_cast<T*>(p.grad_weight) + first;
    T* grad_bias = static_cast<T*>(p.grad_bias) + first;
    const T* mean_error = statistic(slab, kMeanError);
    for (int64_t g = 0; g < groups; ++g) {
      const double rstd = statistic(slab, kRstd)[g * width];
      double group_sum = 0, group_product = 0;
      for (int64_t c = g * width; c < (g + 1) * width; ++c) {
        double sum = 0, product = 0;
        for (int64_t tile = 0; tile < layout.tiles; ++tile) {
          sum += partial(slab, tile, 0)[c], product += partial(slab, tile, 1)[c];
        }
        product = (product - mean_error[c] * sum) * rstd;  // This is now with the normalised x.
        grad_weight[c] = product, grad_bias[c] = sum;
        group_sum += weight[c] * sum, group_product += weight[c] * product;
      }
      const double factor = rstd / (width * layout.pixels);
      double* terms = p.group_terms + 2 * (slab * groups + g);
      terms[0] = -factor * rstd * group_product;
      terms[1] = -factor * group_sum;
    }
    if (p.input_bias) store_grad_input_bias(slab);
  }

  [[gnu::flatten]] void write(int64_t slab, int64_t number) {
    Base::select_slab(slab), select_terms(slab);
    const TileType tile{layout, slab, number};
    Stored* grad_x = static_cast<Stored*>(p.grad_x);
    const int64_t ahead = p.prefetch_distance;
    tile.for_each_strip(kWritePixels, [&](const Strip<T>& strip, int64_t c) {
      const auto terms = grad_and_centered(c);
      const V a = tile.per_lane(gain, c), s = tile.per_lane(slope, c);
      const V b = tile.per_lane(intercept, c);
      strip.for_each([=](int64_t i, int64_t n) {
        const auto [grad_z, centered] = terms(i, n);
        prefetch(grad_x + i, ahead);
        store(grad_x + i, grad_z * a + (centered * s + b), n);
      });
    });
  }

 private:
  // Returns a function that loads the gradient of z and x - center, for the strips at channel c.
  DP_INLINE auto grad_and_centered(int64_t c) const {
    const V m = TileType::per_lane(center, c), a = TileType::per_lane(gain, c);
    const V b = TileType::per_lane(offset, c);
    const Stored *x = Base::x, *grad_y = static_cast<const Stored*>(p.grad_y);
    const int64_t ahead = p.prefetch_distance;
    return [=](int64_t i, int64_t n) {
      prefetch(x + i, ahead), prefetch(grad_y + i, ahead);
      const V centered = load(x + i, n) - m, grad = load(grad_y + i, n);
      if (!silu) return std::pair(grad, centered);
      const V z = centered * a + b, s = sigmoid(z);
      return std::pair(grad * s * (1 + z * (1 - s)), centered);
    };
  }

  // Stores the gradient of the input's bias, which is that of x summed term by term.
  void store_grad_input_bias(int64_t slab) const {
    const int64_t first = slab * layout.channels;
    const T* grad_bias = static_cast<const T*>(p.grad_bias) + first;
    T* grad_input_bias = static_cast<T*>(p.grad_input_bias) + first;
    const T* mean_error = statistic(slab, kMeanError);
    const T* gains = statistic(slab, kGain);
    const T* centered_sum = statistic(slab, kCenteredSum);
    const double pixels = layout.pixels;
    for (int64_t c = 0; c < layout.channels; ++c) {
      const double* terms = p.group_terms + 2 * (slab * groups + c / layout.group_channels);
      const double direct = double(gains[c]) * grad_bias[c];
      const double deviations = centered_sum[c] - pixels * mean_error[c];
      grad_input_bias[c] = direct + terms[0] * deviations + terms[1] * pixels;
    }
  }

  // Gives each channel its group's terms as a line in x - center, unless they are the current ones.
  void select_terms(int64_t slab) {
    if (slab == terms_slab) return;
    terms_slab = slab;
    const int64_t width = layout.group_channels;
    const T* mean_error = statistic(slab, kMeanError);
    for (int64_t g = 0; g < groups; ++g) {
      const double* terms = p.group_terms + 2 * (slab * groups + g);
      for (int64_t c = g * width; c < (g + 1) * width; ++c) {
        slope[c] = terms[0];
        intercept[c] = terms[1] - terms[0] * mean_error[c];
      }
    }
  }

  const simd::Scratch terms_memory{2 * layout.padded_channels * sizeof(T)};
  T *const slope = terms_memory.template as<T>(), *const intercept = slope + layout.padded_channels;
  int64_t terms_slab = -1;
};

// Runs the tasks from `begin` up to `end`. A task is a tile if `passes` is kSum or kWrite alone,
// and otherwise a slab.
template <typename Direction>
void run_passes(const Problem& problem, Passes passes, int64_t begin, int64_t end) {
  Direction pass(problem);
  const int64_t summed_tiles = pass.summed.tiles, tiles = pass.layout.tiles;
  for (int64_t task = begin; task < end; ++task) {
    if (passes == kSum) pass.sum(task / summed_tiles, task % summed_tiles);
    if (passes == kReduce) pass.reduce(task);
    if (passes == kWrite) pass.write(task / tiles, task % tiles);
    if (passes == kAllPasses) {
      for (int64_t tile = 0; tile < summed_tiles; ++tile) pass.sum(task, tile);
      pass.reduce(task);
      for (int64_t tile = 0; tile < tiles; ++tile) pass.write(task, tile);
    }
  }
}

template <template <typename, bool, bool> typename Direction>
void run(const Problem& p, Passes passes, int64_t begin, int64_t end) {
  dispatch_dtype(p.dtype, [&](auto stored) {
    using S = decltype(stored);
    constexpr std::array kPlain = {&run_passes<Direction<S, false, false>>,
                                   &run_passes<Direction<S, true, false>>};
    constexpr std::array kSilu = {&run_passes<Direction<S, false, true>>,
                                  &run_passes<Direction<S, true, true>>};
    (p.silu ? kSilu : kPlain)[p.layout.channels_first](p, passes, begin, end);
  });
}

// These are what one thread runs.
inline void forward(const Problem& p, Passes passes, int64_t begin, int64_t end) {
  run<Forward>(p, passes, begin, end);
}

inline void backward(const Problem& p, Passes passes, int64_t begin, int64_t end) {
  run<Backward>(p, passes, begin, end);
}

}  // namespace dp::norm::DP_ISA_NAME
