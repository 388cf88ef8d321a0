// Checks and registers the normalisation's CPU passes. dp_kernels/cpu/norm.py allocates for them.
#include "common/fused.h"
//
#include "norm/norm.h"

namespace dp::norm {
namespace {

using Optional = std::optional<Tensor>;

// Calls `body` with the `Norm` for these arguments. `x` must not be empty.
template <typename Body>
void with_norm(const Tensor& stats, const Tensor& x, const Optional& weight, const Optional& bias,
               const Optional& scale, const Optional& shift, bool channels_first, bool silu,
               const Body& body) {
  const int64_t B = x.size(0), C = x.size(channels_first ? 1 : 2),
                P = x.size(channels_first ? 2 : 1);
  const int64_t groups = stats.size(1);
  expect(x, "x", {B, x.size(1), x.size(2)}, x.scalar_type(), x);
  expect(stats, "stats", {B, groups, 2}, ScalarType::Double, x);
  STD_TORCH_CHECK(x.numel() > 0 && groups > 0 && C % groups == 0, "invalid groups");
  const auto values = [&](const Optional& t, const Sizes& sizes) {
    if (t) expect(*t, "a parameter", sizes, ScalarType::Double, x);
    return t ? in<double>(*t) : nullptr;
  };
  dispatch_floating(x.scalar_type(), [&](auto stored) {
    using Stored = decltype(stored);
    const auto run = [&](auto activates) {
      body(Norm<Stored, activates>{Cpu(x), Layout{B, C, P, channels_first}, groups, in<Stored>(x),
                                   values(weight, {C}), values(bias, {C}), values(scale, {B, C}),
                                   values(shift, {B, C}), out<double>(stats)},
           stored);
    };
    silu ? run(std::true_type{}) : run(std::false_type{});
  });
}

void expect_like(const Tensor& t, const char* name, const Tensor& x) {
  expect(t, name, {x.size(0), x.size(1), x.size(2)}, x.scalar_type(), x);
}

void forward(Tensor y, Tensor stats, double eps, Tensor x, Optional weight, Optional bias,
             Optional scale, Optional shift, bool channels_first, bool silu) {
  expect_like(y, "y", x);
  prefer_huge_pages(y);
  with_norm(stats, x, weight, bias, scale, shift, channels_first, silu,
            [&](auto norm, auto stored) { norm.forward(eps, out<decltype(stored)>(y)); });
}

void backward(Tensor grad_x, Tensor grads, Tensor grad_y, Tensor stats, Tensor x, Optional weight,
              Optional bias, Optional scale, Optional shift, bool channels_first, bool silu) {
  expect_like(grad_x, "grad_x", x);
  expect_like(grad_y, "grad_y", x);
  prefer_huge_pages(grad_x);
  with_norm(stats, x, weight, bias, scale, shift, channels_first, silu,
            [&](auto norm, auto stored) {
              using Stored = decltype(stored);
              using T = typename decltype(norm)::T;
              const ScalarType wide = sizeof(T) == 8 ? ScalarType::Double : ScalarType::Float;
              expect(grads, "grads", {4, norm.layout.batch, norm.layout.channels}, wide, x);
              norm.backward(in<Stored>(grad_y), out<Stored>(grad_x), out<T>(grads));
            });
}

}  // namespace

#define DP_INPUTS                                                                               \
  "Tensor x, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, bool channels_first, " \
  "bool silu"

STABLE_TORCH_LIBRARY_FRAGMENT(dp_kernels, m) {
  m.def("_normalize(Tensor(a!) y, Tensor(b!) stats, float eps, " DP_INPUTS ") -> ()");
  m.def(
      "_normalize_backward(Tensor(a!) grad_x, Tensor(b!) grads, Tensor grad_y, "
      "Tensor stats, " DP_INPUTS ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(dp_kernels, CPU, m) {
  m.impl("_normalize", TORCH_BOX(&forward));
  m.impl("_normalize_backward", TORCH_BOX(&backward));
}

}  // namespace dp::norm
