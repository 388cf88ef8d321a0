// Checks, schedules and registers deformable convolution for the CPU. How the work is divided
// depends on the shapes alone, so the results are the same on any number of threads.
#include "common/fused.h"
//
#include "deform_conv/problem.h"
#include "simd/launch.h"

#define DP_KERNEL_HEADER "deform_conv/workers.h"
#include "simd/for_each_isa.h"

namespace dp::deform_conv {
namespace {

using Optional = std::optional<Tensor>;

constexpr double kGrain = 1 << 22;         // This many products take some tens of microseconds.
constexpr int64_t kRoundValues = 1 << 21;  // of the input, which the forward pass copies at once
constexpr int64_t kMostLanes = 8, kWantedTasks = 16;

const Sizes kPlanar = {0, 1, 2, 3}, kChannelsLast = {0, 2, 3, 1};

// A checked problem, and the tensors that it points into. `window` has the stride, the padding and
// the dilation, each along the rows and then the columns.
class Call {
 public:
  Call(const Tensor& input, const Tensor& offset, const Tensor& weight, const Optional& mask,
       const Sizes& window) {
    STD_TORCH_CHECK(
        input.dim() == 4 && offset.dim() == 4 && weight.dim() == 4 && window.size() == 6,
        "input, offset, weight or window has the wrong shape");
    p.dtype = widened(input.scalar_type());
    p.batch = input.size(0);
    p.channels = input.size(1);
    p.outputs = weight.size(0);
    p.y = {input.size(2), offset.size(2), weight.size(2), window[0], window[2], window[4]};
    p.x = {input.size(3), offset.size(3), weight.size(3), window[1], window[3], window[5]};
    STD_TORCH_CHECK(weight.size(1) > 0 && p.taps() > 0, "weight has the wrong shape");
    p.groups = p.channels / weight.size(1);
    p.offset_groups = offset.size(1) / (2 * p.taps());
    STD_TORCH_CHECK(p.groups > 0 && p.offset_groups > 0 && p.channels % weight.size(1) == 0 &&
                        p.outputs % p.groups == 0 && p.channels % p.offset_groups == 0,
                    "the groups must divide the channels");
    STD_TORCH_CHECK(p.input_pixels() <= INT32_MAX, "there are too many pixels");
    const int64_t planes = p.offset_groups * p.taps();
    simd::expect_strided(input, "input", sizes_of(input), p.dtype);
    simd::expect_strided(weight, "weight", sizes_of(weight), p.dtype);
    simd::expect_strided(offset, "offset", sizes(2 * planes), p.dtype);
    if (mask) simd::expect_strided(*mask, "mask", sizes(planes), p.dtype);
    p.input = strided(input);
    p.weight = strided(weight);
    p.offset = keep(contiguous_tensor(offset));
    p.mask = mask ? keep(contiguous_tensor(*mask)) : nullptr;
  }

  // The sizes of a tensor that has this many channels at each output pixel.
  Sizes sizes(int64_t channels) const { return {p.batch, channels, p.y.outputs, p.x.outputs}; }

  // Joins the last two axes, which copies only a tensor that is dense in neither order.
  Strided strided(const Tensor& t) {
    const Tensor flat = torch::stable::reshape(t, {t.size(0), t.size(1), t.size(2) * t.size(3)});
    return {keep(flat), {flat.stride(0), flat.stride(1), flat.stride(2)}};
  }

  void* keep(const Tensor& t) { return kept_.emplace_back(t).data_ptr(); }

  template <typename Pass>
  void run(void (*worker)(const Problem&, const Pass&, Tasks&), const Pass& pass, int64_t count) {
    if (count == 0) return;
    const double products =
        double(p.batch) * p.pixels() * p.depth() * (p.outputs + p.groups * kPanel);
    Tasks tasks{count};
    simd::on_threads(lesser(simd::threads_for(products, kGrain), count),
                     [&] { worker(p, pass, tasks); });
  }

  Problem p = {};

 private:
  std::vector<Tensor> kept_;
};

Tensor deform_conv2d(Tensor input, Tensor offset, Tensor weight, Optional bias, Optional mask,
                     Sizes window, bool planar) {
  Call call(input, offset, weight, mask, window);
  Problem& p = call.p;
  const int64_t isa = simd::best_isa(p.dtype);
  if (bias) simd::expect_strided(*bias, "bias", {p.outputs}, p.dtype);
  const Tensor result =
      simd::empty_in_order(call.sizes(p.outputs), planar ? kPlanar : kChannelsLast, p.dtype);
  if (result.numel() == 0) return result;
  p.result = call.strided(result);

  Forward f = {0, p.batch, input.data_ptr()};
  f.bias = bias ? call.keep(contiguous_tensor(*bias)) : nullptr;
  const int64_t packed = p.groups * round_up(p.group_outputs(), kPad) * p.depth();
  f.weights = call.keep(simd::empty_in_order({packed}, {0}, p.dtype));
  call.run(DP_FOR_ISA(isa, weights_worker), f, p.groups * p.panels());
  if (is_in_order(input, kChannelsLast) || input.numel() == 0) {
    call.run(DP_FOR_ISA(isa, forward_worker), f, p.batch * p.tiles());
    return result;
  }

  const int64_t per_sample = p.input_pixels() * p.channels;
  const int64_t per_round = clamp<int64_t>(kRoundValues / per_sample, 1, p.batch);
  f.rows = call.keep(simd::empty_in_order({per_round * per_sample}, {0}, p.dtype));
  for (; f.first_sample < p.batch; f.first_sample += per_round) {
    f.samples = lesser(p.batch - f.first_sample, per_round);
    call.run(DP_FOR_ISA(isa, rows_worker), f, f.samples * ceil_div(p.input_pixels(), kTile));
    call.run(DP_FOR_ISA(isa, forward_worker), f, f.samples * p.tiles());
  }
  return result;
}

Backward divide(const Problem& p, bool wants_inputs, bool wants_weight) {
  Backward g = {};
  g.wants_inputs = wants_inputs;
  g.wants_weight = wants_weight;
  // Narrow blocks are slower on one thread, but give a small problem more tasks.
  g.block = p.batch * p.channels > 2 * kPanel ? kPanel : kPanel / 2;
  g.lanes = lesser(ceil_div(p.channels / p.offset_groups, g.block),
                   ceil_div(kMostLanes, p.offset_groups));
  g.parts = lesser(p.batch, ceil_div(kWantedTasks, g.lanes * p.offset_groups));
  return g;
}

// Returns the input's gradient, and then terms of those of the offset, the mask and the weight,
// which the caller sums over their first axis. A gradient that is not wanted is empty.
std::vector<Tensor> deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight,
                                           Optional mask, Sizes window, bool planar,
                                           bool wants_inputs, bool wants_weight) {
  Call call(input, offset, weight, mask, window);
  Problem& p = call.p;
  simd::expect_strided(grad, "grad", call.sizes(p.outputs), p.dtype);
  p.result = call.strided(grad);
  Backward g = divide(p, wants_inputs, wants_weight);

  const auto stacked = [](int64_t count, Sizes sizes, bool is_wanted) {
    sizes.insert(sizes.begin(), count);
    return is_wanted ? sizes : Sizes{0, 0};
  };
  const int64_t planes = p.offset_groups * p.taps();
  const Tensor grad_input =
      wants_inputs
          ? simd::empty_in_order(sizes_of(input), planar ? kPlanar : kChannelsLast, p.dtype)
          : empty(input, {0}, p.dtype);
  const Tensor grad_offset =
      zeros(input, stacked(g.lanes, call.sizes(2 * planes), wants_inputs), p.dtype);
  const Tensor grad_mask =
      zeros(input, stacked(g.lanes, call.sizes(planes), wants_inputs), p.dtype);
  const Tensor grad_weight =
      empty(input, stacked(g.parts, sizes_of(weight), wants_weight), p.dtype);
  prefer_huge_pages(grad_weight);
  if (wants_inputs) g.grad_input = call.strided(grad_input);
  g.grad_offset = grad_offset.data_ptr();
  g.grad_mask = grad_mask.data_ptr();
  g.grad_weight = grad_weight.data_ptr();
  call.run(DP_FOR_ISA(simd::best_isa(p.dtype), backward_worker), g,
           g.parts * p.offset_groups * g.lanes);
  return {grad_input, grad_offset, grad_mask, grad_weight};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "_cpu_deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, "
      "int[] window, bool planar) -> Tensor");
  m.def(
      "_cpu_deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight, "
      "Tensor? mask, int[] window, bool planar, bool wants_inputs, bool wants_weight) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("_cpu_deform_conv2d", TORCH_BOX(&deform_conv2d));
  m.impl("_cpu_deform_conv2d_backward", TORCH_BOX(&deform_conv2d_backward));
}

}  // namespace dp::deform_conv
