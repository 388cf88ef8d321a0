// Checks, allocates and schedules attention on the CPU. dp_kernels/attention.py has the signatures.
#include "common/fused.h"
//
#include "attention/prefetch.h"
#include "attention/problem.h"
#include "attention/tasks.h"

#define DP_KERNEL_HEADER "attention/attention.h"
#include "simd/for_each_isa.h"

namespace dp::attention {
namespace {

using simd::empty_in_order, simd::expect_strided;

const Sizes kTokensFirst = {0, 2, 1, 3}, kChannelsLast = {0, 2, 3, 1};

// While this exists, subnormal results on this thread become zero. Small softmax weights would
// otherwise take a slow microcode path on some processors.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

int64_t threads_for(const Problem& p) {
  constexpr double kGrain = 1 << 18;  // This many multiply-adds take a few microseconds.
  return simd::threads_for(double(p.sequences()) * (p.queries + 16) * (p.keys + 16) * p.head_dim,
                           kGrain);
}

void run(void (*pass)(const Problem&, TaskQueue&), const Problem& p, int64_t count) {
  run_tasks(count, threads_for(p), p.grad_mask.turns != nullptr, [&](TaskQueue& tasks) {
    [[maybe_unused]] const FlushSubnormals flush;
    pass(p, tasks);
  });
}

// The splits of a forward do not affect its results, so their number follows that of the threads.
void run_forward(Problem& p) {
  if (!p.sequences() || !p.queries) return;
  const int64_t wanted = ceil_div(16 * (threads_for(p) - 1), p.sequences());
  p.splits = clamp<int64_t>(wanted, 1, ceil_div(p.queries, kQueryBlock));
  run(DP_FOR_ISA(simd::best_isa(p.dtype), forward), p, p.sequences() * p.splits);
}

// The splits of a backward set the order of its sums, so their number depends on the shape alone.
// Each one costs a copy of the keys' and values' gradients, and must have enough work to repay it.
void run_backward(Problem& p) {
  constexpr int64_t kTasks = 16, kLeastQueries = 256;
  if (!p.sequences()) return;
  p.splits =
      greater<int64_t>(1, lesser(ceil_div(kTasks, p.sequences()), p.queries / kLeastQueries));
  const int64_t isa = simd::best_isa(p.dtype), tasks = p.sequences() * p.splits;
  if (p.splits == 1) return run(DP_FOR_ISA(isa, backward), p, tasks);
  const Tensor partials = empty_in_order({tasks * 2 * p.keys * p.head_dim}, {0}, widened(p.dtype));
  p.partial_grads = partials.data_ptr();
  run(DP_FOR_ISA(isa, backward), p, tasks);
  run(DP_FOR_ISA(isa, merge_splits), p, p.sequences());
}

// Describes a [B, heads, N, d] tensor, or a [B, heads, N] one. `width` is that of an image whose
// pixels are the N tokens.
Operand tokens_of(const Tensor& t, int64_t width = 0) {
  const auto strides = t.strides();
  const int64_t per_channel = strides.size() > 3 ? strides[3] : 1;
  return {t.data_ptr(), strides[0], strides[1], width * strides[2], strides[2], per_channel};
}

// Describes one of the equal parts of a [B, parts * heads * d, H, W] tensor.
Operand pixels_of(const Tensor& t, const Problem& p, int64_t part = 0) {
  const auto strides = t.strides();
  const int64_t per_head = p.head_dim * strides[1];
  char* data = static_cast<char*>(t.data_ptr()) + part * p.heads * per_head * t.element_size();
  return {data, strides[0], per_head, strides[2], strides[3], strides[1]};
}

Problem sequence_problem(const Tensor& q, const Tensor& k, const Tensor& v,
                         const std::optional<Tensor>& key_lengths, double scale) {
  STD_TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && q.size(3) > 0, "q or k has the wrong shape");
  STD_TORCH_CHECK(scale > 0, "the scale must be positive");
  Problem p{q.scalar_type(), int64_t(q.element_size()),
            q.size(0),       q.size(1),
            q.size(3),       q.size(2),
            k.size(2),       scale};
  expect_strided(q, "q", {p.batch, p.heads, p.queries, p.head_dim}, p.dtype);
  expect_strided(k, "k", {p.batch, p.heads, p.keys, p.head_dim}, p.dtype);
  expect_strided(v, "v", {p.batch, p.heads, p.keys, p.head_dim}, p.dtype);
  p.q = tokens_of(q), p.k = tokens_of(k), p.v = tokens_of(v);
  if (key_lengths) {
    expect_strided(*key_lengths, "key_lengths", {p.batch}, ScalarType::Long);
    const int64_t *lengths = in<int64_t>(*key_lengths), stride = key_lengths->stride(0);
    for (int64_t b = 0; b < p.batch; ++b) {
      p.key_lengths.push_back(clamp<int64_t>(lengths[b * stride], 0, p.keys));
    }
  }
  return p;
}

Mask mask_of(const Tensor& mask, const Problem& p) {
  STD_TORCH_CHECK(mask.is_cpu() && mask.dim() == 4, "mask must be a CPU tensor with four axes");
  const Sizes scores = {p.batch, p.heads, p.queries, p.keys};
  int64_t strides[4];
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t size = mask.size(axis);
    STD_TORCH_CHECK(size == 1 || size == scores[axis], "mask has the wrong shape");
    strides[axis] = size == 1 ? 0 : mask.stride(axis);
  }
  const ScalarType dtype = mask.scalar_type();
  STD_TORCH_CHECK(dtype == ScalarType::Bool || dtype == p.dtype || dtype == widened(p.dtype),
                  "mask has the wrong dtype");
  return {.exists = true,
          .data = in<char>(mask),
          .dtype = dtype,
          .value_bytes = int64_t(mask.element_size()),
          .per_sample = strides[0],
          .per_head = strides[1],
          .per_query = strides[2],
          .per_key = strides[3]};
}

Dropout dropout_of(const Tensor& seed, int64_t threshold, double gain) {
  expect_strided(seed, "seed", {1}, ScalarType::Long);
  return {true, *in<uint64_t>(seed), int32_t(threshold), gain};
}

Sizes lse_sizes(const Problem& p) {
  if (p.mask.is_additive()) return {p.batch, p.heads, p.queries, 2};
  return {p.batch, p.heads, p.queries};
}

// Runs the backward, and returns the gradient of the mask as `MaskGradient` describes it.
Tensor run_backward_with_mask_gradient(Problem& p, const Tensor& mask) {
  STD_TORCH_CHECK(p.mask.is_additive() && mask.size(3) == p.keys, "mask has no gradient");
  MaskGradient& grad = p.grad_mask;
  const int64_t blocks = ceil_div(p.queries, kQueryBlock);
  grad.samples = mask.size(0);
  grad.heads = mask.size(1);
  grad.sums_queries = mask.size(2) != p.queries;
  grad.rows = grad.sums_queries ? blocks : p.queries;
  const int64_t slices = grad.samples * grad.heads;
  const bool is_sum = grad.sums_queries || slices != p.sequences();
  Tensor result = empty_in_order({grad.samples, grad.heads, grad.rows, p.keys}, {0, 1, 2, 3},
                                 is_sum ? widened(p.dtype) : p.mask.dtype);
  std::vector<std::atomic<int64_t>> turns(slices * blocks);
  if (is_sum) {
    torch::stable::zero_(result);
    grad.turns = turns.data();
  }
  grad.data = result.data_ptr();
  run_backward(p);
  return result;
}

Problem window_problem(const Tensor& qkv, int64_t heads, int64_t window) {
  STD_TORCH_CHECK(qkv.dim() == 4 && qkv.is_cpu(), "qkv must be a CPU tensor with four axes");
  STD_TORCH_CHECK(heads > 0 && window > 0, "heads and window must be positive");
  const int64_t dim = qkv.size(1) / 3 / heads, height = qkv.size(2), width = qkv.size(3);
  STD_TORCH_CHECK(dim > 0 && qkv.size(1) == 3 * heads * dim, "qkv has the wrong shape");
  const int64_t tokens = lesser(window, height) * lesser(window, width);
  Problem p{qkv.scalar_type(),
            int64_t(qkv.element_size()),
            qkv.size(0),
            heads,
            dim,
            tokens,
            tokens,
            1 / std::sqrt(double(dim))};
  p.window = lesser(window, height + width + 1), p.height = height, p.width = width;
  p.q = pixels_of(qkv, p, 0), p.k = pixels_of(qkv, p, 1), p.v = pixels_of(qkv, p, 2);
  return p;
}

std::tuple<Tensor, Tensor> attention(Tensor q, Tensor k, Tensor v,
                                     std::optional<Tensor> key_lengths, double scale,
                                     std::optional<Tensor> mask, std::optional<Tensor> seed,
                                     int64_t threshold, double gain) {
  Problem p = sequence_problem(q, k, v, key_lengths, scale);
  if (mask) p.mask = mask_of(*mask, p);
  if (seed) p.dropout = dropout_of(*seed, threshold, gain);
  Tensor out = empty_in_order({p.batch, p.heads, p.queries, p.head_dim}, kTokensFirst, p.dtype);
  const Sizes row_major = p.mask.is_additive() ? Sizes{0, 1, 2, 3} : Sizes{0, 1, 2};
  Tensor lse = empty_in_order(lse_sizes(p), row_major, widened(p.dtype));
  p.out = tokens_of(out), p.lse = tokens_of(lse);
  run_forward(p);
  return {out, lse};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(
    Tensor grad, Tensor q, Tensor k, Tensor v, std::optional<Tensor> key_lengths, Tensor out,
    Tensor lse, double scale, std::optional<Tensor> mask, bool mask_needs_grad,
    std::optional<Tensor> seed, int64_t threshold, double gain) {
  Problem p = sequence_problem(q, k, v, key_lengths, scale);
  if (mask) p.mask = mask_of(*mask, p);
  if (seed) p.dropout = dropout_of(*seed, threshold, gain);
  const Sizes of_queries = {p.batch, p.heads, p.queries, p.head_dim};
  const Sizes of_keys = {p.batch, p.heads, p.keys, p.head_dim};
  expect_strided(grad, "grad", of_queries, p.dtype);
  expect_strided(out, "out", of_queries, p.dtype);
  expect_strided(lse, "lse", lse_sizes(p), widened(p.dtype));
  Tensor grad_q = empty_in_order(of_queries, kTokensFirst, p.dtype);
  Tensor grad_k = empty_in_order(of_keys, kTokensFirst, p.dtype);
  Tensor grad_v = empty_in_order(of_keys, kTokensFirst, p.dtype);
  p.grad_out = tokens_of(grad), p.out = tokens_of(out), p.lse = tokens_of(lse);
  p.grad_q = tokens_of(grad_q), p.grad_k = tokens_of(grad_k), p.grad_v = tokens_of(grad_v);
  if (mask && mask_needs_grad) {
    return {grad_q, grad_k, grad_v, run_backward_with_mask_gradient(p, *mask)};
  }
  run_backward(p);
  return {grad_q, grad_k, grad_v, empty_in_order({0}, {0}, p.dtype)};
}

std::tuple<Tensor, Tensor> window_attention(Tensor qkv, int64_t heads, int64_t window) {
  Problem p = window_problem(qkv, heads, window);
  const Sizes image = {p.batch, heads * p.head_dim, p.height, p.width};
  Tensor out = empty_in_order(image, kChannelsLast, p.dtype);
  Tensor lse = empty_in_order({p.batch, heads, p.height * p.width}, {0, 1, 2}, widened(p.dtype));
  p.out = pixels_of(out, p), p.lse = tokens_of(lse, p.width);
  run_forward(p);
  return {out, lse};
}

Tensor window_attention_backward(Tensor grad, Tensor qkv, Tensor out, Tensor lse, int64_t heads,
                                 int64_t window) {
  Problem p = window_problem(qkv, heads, window);
  const Sizes image = {p.batch, heads * p.head_dim, p.height, p.width};
  expect_strided(grad, "grad", image, p.dtype);
  expect_strided(out, "out", image, p.dtype);
  expect_strided(lse, "lse", {p.batch, heads, p.height * p.width}, widened(p.dtype));
  Tensor grads = empty_in_order({p.batch, 3 * image[1], p.height, p.width}, kChannelsLast, p.dtype);
  p.grad_out = pixels_of(grad, p), p.out = pixels_of(out, p), p.lse = tokens_of(lse, p.width);
  p.grad_q = pixels_of(grads, p, 0);
  p.grad_k = pixels_of(grads, p, 1);
  p.grad_v = pixels_of(grads, p, 2);
  run_backward(p);
  return grads;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def(
      "_cpu_attention(Tensor q, Tensor k, Tensor v, Tensor? key_lengths, "
      "float scale, Tensor? mask, Tensor? seed, int threshold, float gain) -> (Tensor, Tensor)");
  m.def(
      "_cpu_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, "
      "Tensor? key_lengths, Tensor out, Tensor lse, float scale, Tensor? mask, "
      "bool mask_needs_grad, Tensor? seed, int threshold, float gain) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "_cpu_window_attention(Tensor qkv, int heads, int window) -> "
      "(Tensor, Tensor)");
  m.def(
      "_cpu_window_attention_backward(Tensor grad, Tensor qkv, Tensor out, "
      "Tensor lse, int heads, int window) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("_cpu_attention", TORCH_BOX(&attention));
  m.impl("_cpu_attention_backward", TORCH_BOX(&attention_backward));
  m.impl("_cpu_window_attention", TORCH_BOX(&window_attention));
  m.impl("_cpu_window_attention_backward", TORCH_BOX(&window_attention_backward));
}

}  // namespace dp::attention
