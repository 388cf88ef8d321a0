// Checks, allocates and schedules group normalisation on the CPU. dp_kernels/norm.py has the
// signatures.
#include "common/fused.h"
//
#include <numeric>

#include "norm/affine.h"
#include "norm/problem.h"

#define DP_KERNEL_HEADER "norm/norm.h"
#include "simd/for_each_isa.h"

namespace dp::norm {
namespace {

using Optional = std::optional<Tensor>;
using Worker = void (*)(const Problem&, Passes, int64_t begin, int64_t end);

// The shape of x, and the memory layout in which the kernels read and write such tensors.
struct Shape {
  Shape(const Tensor& x, bool channels_first, int64_t groups)
      : dtype(x.scalar_type()), channels_first(channels_first), groups(groups) {
    const auto given = x.sizes();
    sizes.assign(given.begin(), given.end()), order.resize(sizes.size());
    STD_TORCH_CHECK(sizes.size() >= 2 && x.is_cpu(), "x must be [B, C, ...] on the CPU");
    batch = sizes[0], channels = sizes[1];
    STD_TORCH_CHECK(groups > 0 && channels % groups == 0, "groups must divide the channels");
    for (size_t i = 2; i < sizes.size(); ++i) pixels *= sizes[i];
    std::iota(order.begin(), order.end(), 0);
    if (!channels_first) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }

  bool is_empty() const { return !batch || !channels || !pixels; }
  Tensor allocate() const { return simd::empty_in_order(sizes, order, dtype); }
  Sizes stats_sizes() const { return {kStatistics, batch, channels}; }

  // Returns `t` if it is in the kernels' layout, and otherwise a copy that is.
  Tensor dense(const Tensor& t) const {
    if (is_in_order(t, order)) return t;
    Tensor copy = allocate();
    return torch::stable::copy_(copy, t);
  }

  Layout layout() const {
    const int64_t width = channels / groups;
    if (channels_first) return {true, batch * groups, width, pixels, width};
    return {false, batch, channels, pixels, width};
  }

  ScalarType dtype;
  bool channels_first;
  int64_t groups, batch, channels, pixels = 1;
  Sizes sizes, order;
};

// Runs the three passes. The first two use the layout `summed`.
template <typename T>
void run_all(Worker worker, Problem& p, const Layout& summed) {
  const Layout& layout = p.layout;
  const int64_t slabs = layout.slabs, summed_tiles = slabs * summed.tiles;
  const simd::Scratch partials(summed_tiles * p.kPartials * summed.padded_channels * sizeof(T));
  p.partials = partials.as<T>();
  const int64_t values = slabs * layout.channels * layout.pixels;
  // On AMD Zen 5, prefetching saved up to 25% from this size on, and cost 10% on cached tensors.
  if (values >= 1 << 21) {
    p.prefetch_distance = greater<int64_t>(1536, layout.channels_first ? 0 : 8 * layout.channels);
  }
  constexpr double kGrain = 1 << 15;  // This many values take a few microseconds.
  const int64_t threads = simd::threads_for(values, kGrain);
  // Each thread takes one range, as in torch's own operators, so it reads what it has just written
  // there.
  const auto run = [&](Passes passes, int64_t count, int64_t threads) {
    const auto work = [&](int64_t begin, int64_t end) { worker(p, passes, begin, end); };
    threads == 1 ? work(0, count)
                 : torch::stable::parallel_for(0, count, ceil_div(count, threads), work);
  };
  // A thread that takes a whole slab finds it in its cache again when it writes. That is worth an
  // uneven division of the work, up to a quarter.
  if (4 * round_up(slabs, threads) <= 5 * slabs) return run(kAllPasses, slabs, threads);
  run(kSum, summed_tiles, threads);
  run(kReduce, slabs, 1);
  run(kWrite, slabs * layout.tiles, threads);
}

std::tuple<Tensor, Tensor> group_norm(Tensor x, Optional input_bias, Optional weight, Optional bias,
                                      Optional scale, Optional shift, bool channels_first,
                                      bool silu, int64_t groups, double eps) {
  const Shape shape(x, channels_first, groups);
  Tensor y = shape.allocate();
  Tensor stats = simd::empty_in_order(shape.stats_sizes(), {0, 1, 2}, widened(shape.dtype));
  if (shape.is_empty()) return {y, torch::stable::zero_(stats)};
  x = shape.dense(x);
  const Parameters parameters = {input_bias, weight, bias, scale, shift};
  dispatch_widened(shape.dtype, [&](auto real) {
    const Affine<decltype(real)> affine(parameters, shape.batch, shape.channels);
    Problem p{shape.dtype, shape.layout(), silu, x.data_ptr(), stats.data_ptr()};
    p.weight = affine.folded_weight, p.bias = affine.folded_bias;
    p.input_bias = affine.input_bias();
    p.eps = eps, p.y = y.data_ptr();
    const Worker worker = DP_FOR_ISA(simd::best_isa(p.dtype), forward);
    run_all<decltype(real)>(worker, p, p.layout_for_statistics());
  });
  return {y, stats};
}

std::vector<Tensor> group_norm_backward(Tensor grad, Tensor stats, Tensor x, Optional input_bias,
                                        Optional weight, Optional bias, Optional scale,
                                        Optional shift, bool channels_first, bool silu,
                                        int64_t groups) {
  const Shape shape(x, channels_first, groups);
  simd::expect_strided(grad, "grad", shape.sizes, shape.dtype);
  simd::expect_strided(stats, "stats", shape.stats_sizes(), widened(shape.dtype));
  x = shape.dense(x), grad = shape.dense(grad);
  stats = contiguous_tensor(stats);
  std::vector<Tensor> grads = {shape.allocate()};
  const Parameters parameters = {input_bias, weight, bias, scale, shift};
  dispatch_widened(shape.dtype, [&](auto real) {
    using T = decltype(real);
    const Affine<T> affine(parameters, shape.batch, shape.channels);
    std::vector<T> of_weight(shape.batch * shape.channels), of_bias(of_weight.size());
    std::vector<T> of_input_bias(input_bias ? of_weight.size() : 0);
    if (!shape.is_empty()) {
      std::vector<double> group_terms(2 * shape.batch * shape.groups);
      Problem p{shape.dtype, shape.layout(), silu, x.data_ptr(), stats.data_ptr()};
      p.weight = affine.folded_weight;
      p.input_bias = affine.input_bias();
      p.grad_input_bias = of_input_bias.data();
      p.grad_y = grad.data_ptr(), p.grad_x = grads[0].data_ptr();
      p.grad_weight = of_weight.data(), p.grad_bias = of_bias.data();
      p.group_terms = group_terms.data();
      run_all<T>(DP_FOR_ISA(simd::best_isa(p.dtype), backward), p, p.layout);
    }
    affine.append_gradients(of_input_bias.data(), of_weight.data(), of_bias.data(), grads);
  });
  return grads;
}

}  // namespace

#define DP_INPUTS                                                                              \
  "Tensor x, Tensor? input_bias, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, " \
  "bool channels_first, bool silu, int groups"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("_cpu_group_norm(" DP_INPUTS ", float eps) -> (Tensor, Tensor)");
  m.def("_cpu_group_norm_backward(Tensor grad, Tensor stats, " DP_INPUTS ") -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("_cpu_group_norm", TORCH_BOX(&group_norm));
  m.impl("_cpu_group_norm_backward", TORCH_BOX(&group_norm_backward));
}

}  // namespace dp::norm
