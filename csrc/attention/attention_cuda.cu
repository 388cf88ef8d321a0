// Checks the arguments of attention's CUDA kernels, launches them and registers them.
// dp_kernels/cuda/attention.py says when they run, and dp_kernels/attention.py has the signatures.
#include "attention/backward.cuh"
#include "attention/forward.cuh"
#include "common/strided.h"

namespace dp::attention::gpu {

constexpr int64_t kValueBytes = 2;
constexpr int64_t kLargestWindow = 1024;
inline const Sizes kTokensFirst = {0, 2, 1, 3};   // of [B, heads, N, d]
inline const Sizes kChannelsLast = {0, 2, 3, 1};  // of [B, C, H, W]

// The strides are in values.
inline Operand operand(const Tensor& t, int64_t offset, int64_t per_sample, int64_t per_head,
                       int64_t per_row, int64_t per_channel) {
  char* const data = static_cast<char*>(t.data_ptr()) + offset * kValueBytes;
  STD_TORCH_CHECK(per_channel == 1 && uintptr_t(data) % sizeof(uint4) == 0 &&
                      (per_sample | per_head | per_row) % kVector == 0 && per_row <= INT32_MAX,
                  "a head's channels must be contiguous, and aligned to 16 bytes");
  return {data, per_sample * kValueBytes, per_head * kValueBytes, unsigned(per_row * kValueBytes)};
}

// The stride of an axis of one entry means nothing.
inline int64_t stride_of(const Tensor& t, int axis) {
  return t.size(axis) > 1 ? t.stride(axis) : 0;
}

inline Operand of_tokens(const Tensor& t) {
  return operand(t, 0, stride_of(t, 0), stride_of(t, 1), stride_of(t, 2), t.stride(3));
}

// One part of the channels of an image [B, parts * heads * 32, H, W].
inline Operand of_image(const Tensor& t, int part, int64_t heads) {
  const int64_t per_pixel = t.size(3) > 1 ? t.stride(3) : stride_of(t, 2);
  STD_TORCH_CHECK(t.size(2) == 1 || t.stride(2) == t.size(3) * per_pixel,
                  "an image's pixels must be evenly spaced");
  return operand(t, part * heads * kGroup, stride_of(t, 0), kGroup, per_pixel, t.stride(1));
}

// A checked problem, without its `out` and `lse`.
struct Call {
  Problem p = {};
  int64_t batch;
  Sizes result;  // the sizes of the output
  std::optional<Tensor> lengths;

  Call(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& key_lengths,
       double scale) {
    STD_TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && q.size(3) == kGroup, "expected heads of 32");
    batch = q.size(0);
    result = sizes_of(q);
    expect_strided(k, "k", {batch, q.size(1), k.size(2), kGroup}, q.scalar_type(), q);
    expect_strided(v, "v", sizes_of(k), q.scalar_type(), q);
    if (key_lengths) {
      expect_strided(*key_lengths, "key_lengths", {batch}, key_lengths->scalar_type(), q);
      lengths = Padded(*key_lengths, {0}, 1, ScalarType::Long).filled();
      p.key_lengths = in<int64_t>(*lengths);
    }
    p.q = of_tokens(q);
    p.k = of_tokens(k);
    p.v = of_tokens(v);
    set_scale(scale);
    set_sizes(q.size(1), q.size(2), k.size(2), q.size(2), 1);
  }

  Call(const Tensor& qkv, int64_t heads, int64_t window) {
    STD_TORCH_CHECK(qkv.dim() == 4 && qkv.size(1) == 3 * heads * kGroup && window > 0,
                    "expected an image with heads of 32");
    const int64_t height = qkv.size(2);
    const int64_t width = qkv.size(3);
    batch = qkv.size(0);
    result = {batch, heads * kGroup, height, width};
    p.q = of_image(qkv, 0, heads);
    p.k = of_image(qkv, 1, heads);
    p.v = of_image(qkv, 2, heads);
    set_scale(1 / sqrt(kGroup));
    const int64_t tokens = std::min(window, height) * std::min(window, width);
    const int64_t windows = ceil_div(height, window) * ceil_div(width, window);
    set_sizes(heads, tokens, tokens, height * width, windows);
    if (windows == 1) return;
    STD_TORCH_CHECK(window <= kLargestWindow, "the window is too large");
    p.window = window;
    p.height = height;
    p.width = width;
    p.windows_across = ceil_div(width, window);
  }

  int64_t sequences() const { return batch * p.heads * p.windows; }
  Sizes statistics() const { return {batch, p.heads, p.rows}; }

  // Returns the log-sum-exps.
  Tensor forward(const Tensor& output, const Operand& at) {
    const Cuda cuda(output);
    const Tensor lse = empty(output, statistics(), ScalarType::Float);
    p.out = at;
    p.lse = out<float>(lse);
    const unsigned parts = ceil_div(p.queries, kBlockQueries);
    const unsigned blocks = sequences() * parts;
    dispatch_16_bit(output.scalar_type(), [&](auto value) {
      cuda.launch_whole<kForwardThreads>(forward_kernel<decltype(value)>, blocks, p, parts);
    });
    return lse;
  }

  void backward(const Tensor& output, const Operand& at, const Tensor& lse, Gradients grad) {
    const Cuda cuda(output);
    expect(lse, "lse", statistics(), ScalarType::Float, output);
    p.out = at;
    p.lse = out<float>(lse);
    grad.tiles = ceil_div(p.queries, kTileQueries);
    const unsigned parts = ceil_div(p.keys, kBlockKeys);
    const unsigned blocks = sequences() * parts;
    dispatch_16_bit(output.scalar_type(), [&](auto value) {
      using T = decltype(value);
      if (parts == 1) {
        return cuda.launch_whole<kBackwardThreads>(backward_kernel<T, false>, blocks, p, grad,
                                                   parts);
      }
      const unsigned tiles = sequences() * grad.tiles;
      const Tensor sums = zeros(output, {tiles, kTileSums}, ScalarType::Float);
      grad.query_sums = out<float>(sums);
      cuda.launch_whole<kBackwardThreads>(backward_kernel<T, true>, blocks, p, grad, parts);
      cuda.launch_whole<kBackwardThreads>(round_queries_kernel<T>, tiles, p, grad);
    });
  }

 private:
  void set_scale(double scale) {
    p.scale = scale;
    p.factor = scale * M_LOG2E;
  }

  void set_sizes(int64_t heads, int64_t queries, int64_t keys, int64_t rows, int64_t windows) {
    const int64_t longest = std::max(queries, keys);
    STD_TORCH_CHECK(std::min({batch, heads, queries, keys}) > 0 && std::max(rows, keys) < 1 << 30 &&
                        double(batch) * heads * windows * ceil_div(longest, 32) < INT32_MAX,
                    "attention's sizes are out of the range of its CUDA kernels");
    p.heads = heads;
    p.queries = queries;
    p.keys = keys;
    p.rows = rows;
    p.windows = windows;
  }
};

inline Tensor like(const Tensor& t, const Sizes& order) {
  return allocate(&t, sizes_of(t), order, t.scalar_type());
}

std::tuple<Tensor, Tensor> attention(Tensor q, Tensor k, Tensor v,
                                     std::optional<Tensor> key_lengths, double scale) {
  Call call(q, k, v, key_lengths, scale);
  const Tensor output = like(q, kTokensFirst);
  return {output, call.forward(output, of_tokens(output))};
}

std::tuple<Tensor, Tensor, Tensor> attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v,
                                                      std::optional<Tensor> key_lengths,
                                                      Tensor output, Tensor lse, double scale) {
  Call call(q, k, v, key_lengths, scale);
  expect_strided(grad, "grad", call.result, q.scalar_type(), q);
  expect_strided(output, "out", call.result, q.scalar_type(), q);
  const Tensor grad_q = like(q, kTokensFirst);
  const Tensor grad_k = like(k, kTokensFirst);
  const Tensor grad_v = like(v, kTokensFirst);
  call.backward(output, of_tokens(output), lse,
                {of_tokens(grad), of_tokens(grad_q), of_tokens(grad_k), of_tokens(grad_v)});
  return {grad_q, grad_k, grad_v};
}

std::tuple<Tensor, Tensor> window_attention(Tensor qkv, int64_t heads, int64_t window) {
  Call call(qkv, heads, window);
  const Tensor output = allocate(&qkv, call.result, kChannelsLast, qkv.scalar_type());
  return {output, call.forward(output, of_image(output, 0, heads))};
}

Tensor window_attention_backward(Tensor grad, Tensor qkv, Tensor output, Tensor lse, int64_t heads,
                                 int64_t window) {
  Call call(qkv, heads, window);
  expect_strided(grad, "grad", call.result, qkv.scalar_type(), qkv);
  expect_strided(output, "out", call.result, qkv.scalar_type(), qkv);
  const Tensor result = like(qkv, kChannelsLast);
  call.backward(output, of_image(output, 0, heads), lse,
                {of_image(grad, 0, heads), of_image(result, 0, heads), of_image(result, 1, heads),
                 of_image(result, 2, heads)});
  return result;
}

}  // namespace dp::attention::gpu

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "_cuda_attention(Tensor q, Tensor k, Tensor v, Tensor? key_lengths, float scale) "
      "-> (Tensor, Tensor)");
  m.def(
      "_cuda_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? key_lengths, "
      "Tensor out, Tensor lse, float scale) -> (Tensor, Tensor, Tensor)");
  m.def("_cuda_window_attention(Tensor qkv, int heads, int window) -> (Tensor, Tensor)");
  m.def(
      "_cuda_window_attention_backward(Tensor grad, Tensor qkv, Tensor out, Tensor lse, int heads, "
      "int window) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CUDA, m) {
  namespace gpu = dp::attention::gpu;
  m.impl("_cuda_attention", TORCH_BOX(&gpu::attention));
  m.impl("_cuda_attention_backward", TORCH_BOX(&gpu::attention_backward));
  m.impl("_cuda_window_attention", TORCH_BOX(&gpu::window_attention));
  m.impl("_cuda_window_attention_backward", TORCH_BOX(&gpu::window_attention_backward));
}
