// Checks the arguments of frustum_to_bev's CUDA kernels, launches them and registers them.
// dp_kernels/cuda/lift.py says when they run.
#include "common/strided.h"
#include "lift/gather.cuh"
#include "lift/scatter.cuh"

namespace dp::lift::gpu {

constexpr int kLevelsInShare = 4;  // the most for a block of the images' gradients
// A block of the weight's gradient ends with many atomic additions, so it takes up to this many
// patches. It takes fewer while there would not be about kWeightBlocks blocks.
constexpr int kPatchesInShare = 32;
constexpr int kWeightBlocks = 256;

// The backward's first kernel. Work item: packs one vector of the weight, or clears one of sums.
struct Prepare {
  PackWeight pack;
  int64_t weight_vectors;
  uint4* sums;

  DP_DEVICE void operator()(int64_t i) const {
    if (i < weight_vectors) return pack(i);
    sums[i - weight_vectors] = uint4{};
  }
};

// The backward's last kernel. Work item: rounds a few sums into one of the three gradients.
template <typename T>
struct Finish {
  ImageSums sums;
  const float* weight_sums;
  uint4* grad_features;                // [B, N, H, W, groups]
  uint16_t *grad_depth, *grad_weight;  // [B, N, H, W, D] and [O, C, Z]
  int64_t feature_vectors, depth_values, weight_values;
  int channels, groups, output_groups, nz;

  DP_HD int64_t depth_vectors() const { return ceil_div(depth_values, kVector); }
  DP_HD int64_t count() const { return weight_values + feature_vectors + depth_vectors(); }

  DP_DEVICE void operator()(int64_t i) const {
    if (i < feature_vectors) return round_features(i);
    if (i < feature_vectors + depth_vectors()) return round_depth(i - feature_vectors);
    round_weight(i - feature_vectors - depth_vectors());
  }

 private:
  template <int kCount>
  struct alignas(16) Floats {
    float at[kCount];
  };

  DP_DEVICE void round_features(int64_t i) const {
    const auto& group = reinterpret_cast<const Floats<kGroup>*>(sums.features)[i / kVectors];
    const float* first = group.at + place_in_group(i % kVectors * kVector);
    grad_features[i] = vector_of([&](int n) {
      return ptx::pack<T>(first[place_in_group(2 * n)], first[place_in_group(2 * n + 1)]);
    });
  }

  DP_DEVICE void round_depth(int64_t i) const {
    const auto values = reinterpret_cast<const Floats<kVector>*>(sums.depth)[i];
    if ((i + 1) * kVector <= depth_values) {
      reinterpret_cast<uint4*>(grad_depth)[i] =
          vector_of([&](int n) { return ptx::pack<T>(values.at[2 * n], values.at[2 * n + 1]); });
      return;
    }
    for (int64_t k = i * kVector; k < depth_values; ++k) {
      grad_depth[k] = ptx::pack<T>(sums.depth[k], 0);
    }
  }

  DP_DEVICE void round_weight(unsigned i) const {
    const unsigned z = i % nz;
    const unsigned channel = i / nz % channels;
    const unsigned output = i / nz / channels;
    const unsigned square = (z * groups + channel / kGroup) * output_groups + output / kGroup;
    const int place = place_in_square(channel % kGroup, output % kGroup);
    grad_weight[i] = ptx::pack<T>(weight_sums[square * kGroup * kGroup + place], 0);
  }
};

inline const Sizes kMapOrder = {0, 2, 3, 1};  // of [B, C, Y, X], with channels last

// A checked problem, and the tensors that it points into.
class Call {
 public:
  Call(const Tensor& features, const std::optional<Tensor>& depth, const Tensor& projection,
       const Tensor& weight, const std::vector<double>& metric, const Sizes& shape, int64_t spacing,
       bool mean)
      : dtype(features.scalar_type()), weight_(weight) {
    const int64_t axes = features.dim();
    STD_TORCH_CHECK((axes == 4 || axes == 5) && weight.dim() == 2 && metric.size() == 8 &&
                        shape.size() == 3 && std::min({shape[0], shape[1], shape[2]}) > 0,
                    "expected images, a matrix, eight lengths and three sizes");
    STD_TORCH_CHECK(features.numel() && weight.numel(), "expected tensors that are not empty");
    image_order = axes == 4 ? kMapOrder : Sizes{0, 1, 3, 4, 2};
    batch = features.size(0);
    channels = features.size(axes - 3);
    outputs = weight.size(0);
    expect_strided(weight, "weight", {outputs, channels * shape[2]}, dtype, features);
    Sizes sizes = sizes_of(features);
    const int64_t cameras = axes == 5 ? sizes[1] : 1;
    const int64_t height = sizes[axes - 2];
    const int64_t width = sizes[axes - 1];
    const int64_t bins = depth && depth->dim() == axes ? depth->size(axes - 3) : 1;
    const int64_t groups = ceil_div(channels, kGroup);
    const int64_t output_groups = outputs > kGroup ? round_up(ceil_div(outputs, kGroup), 2) : 1;
    const int64_t patches_across = ceil_div(shape[0], kPatchColumns);
    const int64_t patches_down = ceil_div(shape[1], kPatchRows);
    const double squares = double(shape[2]) * groups * output_groups;
    STD_TORCH_CHECK(bins > 0 && std::max({height, width, bins, shape[0], shape[1]}) <= 1 << 22 &&
                        std::max({double(height) * width * std::max(bins, groups * kGroup),
                                  double(cameras), squares * kGroup * kGroup,
                                  squares * batch * patches_across * patches_down}) < INT32_MAX,
                    "the lift's sizes are out of the range of its CUDA kernels");

    p.cameras = cameras;
    p.height = height;
    p.width = width;
    p.bins = bins;
    p.groups = groups;
    p.output_groups = output_groups;
    p.nx = shape[0];
    p.ny = shape[1];
    p.nz = shape[2];
    p.patches_across = patches_across;
    p.patches_down = patches_down;
    p.patches = batch * patches_across * patches_down;
    p.is_mean = mean && cameras > 1;
    read_metric(metric, spacing);
    if (depth) {
      sizes[axes - 3] = bins;
      expect_strided(*depth, "depth", sizes, dtype, features);
      read_depth(*depth);
    }
    sizes.resize(axes - 3);
    sizes.insert(sizes.end(), {3, 4});
    expect(projection, "projection", sizes, ScalarType::Float, features);
    p.projection = in<float>(projection);
    rows_ = Padded::input(features, image_order, kGroup);
    p.features = in<uint4>(*rows_);
  }

  int64_t squares() const { return int64_t(p.nz) * p.groups * p.output_groups; }

  // Packs the weight into `memory`, to map channels to outputs or, if `is_transposed`, back.
  PackWeight packer(uint4* memory, bool is_transposed) const {
    const int64_t per_level = weight_.stride(1);
    PackWeight pack{{memory, p.groups, p.output_groups},
                    in<uint16_t>(weight_),
                    per_level,
                    per_level * p.nz,
                    weight_.stride(0),
                    int(channels),
                    int(outputs),
                    is_transposed};
    if (is_transposed) {
      std::swap(pack.squares.source_groups, pack.squares.target_groups);
      std::swap(pack.per_source, pack.per_target);
      std::swap(pack.sources, pack.targets);
    }
    return pack;
  }

  // Calls `body` with a value of the dtype, and with kIn and kOut as integral constants.
  template <typename Body>
  void dispatch(const Body& body) const {
    const auto in_pairs = [](int groups, const auto& then) {
      if (groups % 2) return then(std::integral_constant<int, 1>{});
      then(std::integral_constant<int, 2>{});
    };
    dispatch_16_bit(dtype, [&](auto value) {
      in_pairs(p.groups, [&](auto in) {
        in_pairs(p.output_groups, [&](auto out) { body(value, in, out); });
      });
    });
  }

  Problem p = {};
  ScalarType dtype;
  Sizes image_order;
  int64_t batch, channels, outputs;

 private:
  void read_metric(const std::vector<double>& metric, int64_t spacing) {
    p.first = {float(metric[0]), float(metric[1]), float(metric[2])};
    p.step = {float(metric[3]), float(metric[4]), float(metric[5])};
    p.spacing = Spacing(spacing % kUnaligned);
    p.near = metric[6];
    p.scale = bin_scale(p.spacing, p.bins, metric[6], metric[7]);
    p.gain = spacing < kUnaligned ? 1 : p.bins / (p.bins - 1.);
    p.shift = spacing < kUnaligned ? 0 : 0.5;
  }

  void read_depth(const Tensor& depth) {
    const int64_t axes = depth.dim();
    int64_t span = 0;
    for (int64_t axis = axes - 3; axis < axes; ++axis) {
      span += (depth.size(axis) - 1) * depth.stride(axis);
    }
    STD_TORCH_CHECK(span < INT32_MAX, "one image's depth spans too much memory");
    p.depth = in<uint16_t>(depth);
    p.per_sample = depth.stride(0);
    p.per_camera = axes == 5 ? depth.stride(1) : 0;
    p.per_bin = depth.stride(axes - 3);
    p.per_row = depth.stride(axes - 2);
    p.per_column = depth.stride(axes - 1);
  }

  const Tensor& weight_;
  std::optional<Tensor> rows_;
};

Tensor frustum_to_bev(Tensor features, std::optional<Tensor> depth, Tensor projection,
                      Tensor weight, std::vector<double> metric, Sizes shape, int64_t spacing,
                      bool mean) {
  const Cuda cuda(features);
  const Call call(features, depth, projection, weight, metric, shape, spacing, mean);
  const Problem& p = call.p;
  const Tensor bev =
      allocate(&features, {call.batch, call.outputs, p.ny, p.nx}, kMapOrder, call.dtype);
  Padded padded(bev, kMapOrder, kVector, call.dtype);
  const Tensor squares = cuda.workspace<uint4>(call.squares() * kSquareVectors);
  const PackWeight pack = call.packer(out<uint4>(squares), false);
  cuda.each(call.squares() * kSquareVectors, 0, pack);
  call.dispatch([&](auto value, auto kIn, auto kOut) {
    cuda.launch_whole<kThreads>(forward_kernel<decltype(value), kIn, kOut>,
                                p.patches * (p.output_groups / kOut), p, pack.squares,
                                out<uint4>(padded.rows), int(padded.width / kVector));
  });
  padded.write_back();
  return bev;
}

std::tuple<Tensor, Tensor, Tensor> frustum_to_bev_backward(Tensor grad, Tensor features,
                                                           std::optional<Tensor> depth,
                                                           Tensor projection, Tensor weight,
                                                           std::vector<double> metric, Sizes shape,
                                                           int64_t spacing, bool mean) {
  const Cuda cuda(features);
  const Call call(features, depth, projection, weight, metric, shape, spacing, mean);
  const Problem& p = call.p;
  expect_strided(grad, "grad", {call.batch, call.outputs, p.ny, p.nx}, call.dtype, features);
  const Tensor upstream = Padded::input(grad, kMapOrder, p.output_groups * kGroup);
  const Tensor grad_features =
      allocate(&features, sizes_of(features), call.image_order, call.dtype);
  const Tensor grad_depth =
      depth ? allocate(&features, sizes_of(*depth), call.image_order, call.dtype)
            : empty(features, {0}, call.dtype);
  const Tensor grad_weight = empty(features, sizes_of(weight), call.dtype);
  Padded padded(grad_features, call.image_order, kGroup, call.dtype);

  // One allocation holds the packed weight, and then the three gradients' float32 sums.
  const int64_t weight_vectors = call.squares() * kSquareVectors;
  const int64_t weight_floats = call.squares() * kGroup * kGroup;
  const int64_t floats =
      weight_floats + padded.rows.numel() + round_up(grad_depth.numel(), kVector);
  const Tensor memory = cuda.workspace<uint4>(weight_vectors + floats / 4);
  uint4* const cleared = out<uint4>(memory) + weight_vectors;
  float* const weight_sums = reinterpret_cast<float*>(cleared);
  const ImageSums sums{weight_sums + weight_floats,
                       weight_sums + weight_floats + padded.rows.numel()};
  const PackWeight pack = call.packer(out<uint4>(memory), true);
  cuda.each(weight_vectors + floats / 4, 0, Prepare{pack, weight_vectors, cleared});

  call.dispatch([&](auto value, auto kIn, auto kOut) {
    using T = decltype(value);
    const unsigned level_shares = ceil_div(p.nz, kLevelsInShare);
    cuda.launch_whole<kThreads>(image_gradients_kernel<T, kIn, kOut>,
                                p.patches * (p.groups / kIn) * level_shares, p, in<uint4>(upstream),
                                pack.squares, sums, level_shares);
    const int64_t parts = call.squares() / (kIn * kOut);
    const unsigned patch_shares =
        clamp<int64_t>(kWeightBlocks / parts, ceil_div(p.patches, kPatchesInShare), p.patches);
    cuda.launch_whole<kThreads>(weight_gradient_kernel<T, kIn, kOut>, patch_shares * parts, p,
                                in<uint4>(upstream), weight_sums, patch_shares);
    const Finish<T> finish{sums,
                           weight_sums,
                           out<uint4>(padded.rows),
                           out<uint16_t>(grad_depth),
                           out<uint16_t>(grad_weight),
                           padded.rows.numel() / kVector,
                           grad_depth.numel(),
                           grad_weight.numel(),
                           int(call.channels),
                           p.groups,
                           p.output_groups,
                           p.nz};
    cuda.each(finish.count(), 0, finish);
  });
  padded.write_back();
  return {grad_features, grad_depth, grad_weight};
}

}  // namespace dp::lift::gpu

#define DP_LIFT_ARGUMENTS                                                                    \
  "Tensor features, Tensor? depth, Tensor projection, Tensor weight, float[] metric, int[] " \
  "shape, int spacing, bool mean"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("_cuda_frustum_to_bev(" DP_LIFT_ARGUMENTS ") -> Tensor");
  m.def("_cuda_frustum_to_bev_backward(Tensor grad, " DP_LIFT_ARGUMENTS
        ") -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  m.impl("_cuda_frustum_to_bev", TORCH_BOX(&dp::lift::gpu::frustum_to_bev));
  m.impl("_cuda_frustum_to_bev_backward", TORCH_BOX(&dp::lift::gpu::frustum_to_bev_backward));
}
