from functools import partial

import pytest
import torch
import torchvision.ops
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from dp_kernels import DeformConv2d, deform_conv2d, reference
from dp_kernels.deform_conv import deform_conv2d_gradients
from dp_kernels.tuning import tables
from tests.kernels.helpers import assert_matches_reference, with_gradients
from tests.kernels.isa import on_threads

NAN, INF = float("nan"), float("inf")
on_a_gpu = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def problem(
    batch=2,
    channels=4,
    outputs=6,
    size=(5, 7),
    kernel=(2, 3),
    groups=1,
    offset_groups=1,
    has_mask=True,
    **window,
):
    """A call that takes a module of ops, and its inputs: input, offset, weight, bias and mask."""
    weight = torch.randn(outputs, channels // groups, *kernel)
    plane = F.conv2d(torch.zeros(1, 1, *size), torch.zeros(1, 1, *kernel), **window).shape[2:]
    taps = offset_groups * kernel[0] * kernel[1]
    inputs = [torch.randn(batch, channels, *size), 1.5 * torch.randn(batch, 2 * taps, *plane)]
    inputs += [weight, torch.randn(outputs), *[torch.randn(batch, taps, *plane)] * has_mask]

    def call(ops, input, offset, weight, bias, mask=None):
        return ops.deform_conv2d(input, offset, weight, bias, mask=mask, **window)

    return call, inputs


def results(ops, call, inputs, device="cpu", dtype=torch.float32):
    return with_gradients(partial(call, ops), inputs, dtype, device)


def assert_matches_torchvision(call, inputs, device="cpu", dtype=torch.float32):
    want = results(torchvision.ops, call, inputs, dtype=torch.float64)
    tolerance = 1e-12 if dtype == torch.float64 else 3e-6
    for got, exact in zip(results(dp_kernels, call, inputs, device, dtype), want, strict=True):
        assert_close(got, exact, rtol=0, atol=tolerance * max(float(exact.abs().max()), 1))


POINT = {"batch": 1, "kernel": (1, 1)}
CASES = {
    "the first version": {"has_mask": False, "padding": 1},
    "a window that differs by axis": {"stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)},
    "groups": {**POINT, "channels": 8, "groups": 2, "offset_groups": 4},
    "groups that overlap": {**POINT, "channels": 6, "groups": 3, "offset_groups": 2},
    "depthwise": {**POINT, "channels": 3, "groups": 3},
    "several tiles": {"size": (9, 13), "kernel": (1, 2)},
    "several blocks": {**POINT, "channels": 148, "outputs": 263},
    "one of everything": {**POINT, "channels": 1, "outputs": 1, "size": (1, 1)},
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_torchvisions(case, backend):
    assert_matches_torchvision(*problem(**CASES[case]), backend)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_is_torchvisions(case):
    call, inputs = problem(**CASES[case])
    got = results(reference, call, inputs, dtype=torch.float64)
    assert_close(got, results(torchvision.ops, call, inputs, dtype=torch.float64))


@pytest.mark.parametrize("channels", [3, 32, 75, 600])
def test_each_instruction_set(channels, isa):
    for dtype in (torch.float32, torch.float64):
        assert_matches_torchvision(*problem(channels=channels, outputs=83), dtype=dtype)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(
    counts=st.tuples(*[st.integers(1, n) for n in (5, 12, 9, 3, 3)]),
    shape=st.fixed_dictionaries({"size": pairs(5, 12), "kernel": pairs(1, 3)}),
    window=st.fixed_dictionaries(
        {"stride": pairs(1, 3), "padding": pairs(0, 2), "dilation": pairs(1, 2)}
    ),
    has_mask=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
def test_any_sizes(counts, shape, window, has_mask, threads):
    batch, run, group_outputs, groups, offset_groups = counts
    sizes = batch, run * groups * offset_groups, group_outputs * groups
    options = {"groups": groups, "offset_groups": offset_groups, "has_mask": has_mask}
    case = problem(*sizes, **shape, **options, **window)
    on_threads(threads, lambda: assert_matches_torchvision(*case, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, backend, request):
    if dtype == torch.bfloat16 and request.node.callspec.params["backend"] == "interpreter":
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    call, inputs = problem(channels=16, outputs=16)
    rounded = [t.to(dtype) for t in inputs]
    want = results(torchvision.ops, call, rounded, dtype=torch.float64)
    for got, exact in zip(results(dp_kernels, call, rounded, backend, dtype), want, strict=True):
        assert (got - exact).norm() <= torch.finfo(dtype).eps * exact.norm()


def test_offsets_of_zero_give_a_plain_convolution_and_torchvisions_slopes(backend):
    call, inputs = problem(has_mask=False, padding=1)
    inputs[1].zero_()
    plain = F.conv2d(inputs[0], *inputs[2:], padding=1)
    assert_close(results(dp_kernels, call, inputs, backend)[0].float(), plain)
    assert_matches_torchvision(call, inputs, backend)


def test_a_wide_image_is_sampled_as_accurately_as_a_narrow_one(backend):
    assert_matches_torchvision(*problem(1, 1, 2, (2, 60_000), stride=(1, 7001)), backend)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_offset_that_is_far_off_or_not_finite_samples_nothing(axis, backend):
    call, inputs = problem(size=(3, 6), **POINT)
    inputs[1][:, axis] = torch.tensor([NAN, INF, -INF, 3e38, -(2.0**31), 2.0**32])
    inputs[0].fill_(NAN)
    for ops in (dp_kernels, reference):
        out, *grads = results(ops, call, inputs, backend)
        assert_close(out.float(), inputs[3][:, None, None].expand_as(out))
        assert not any(grads[i].any() for i in (0, 1, 2, 4))


def test_no_samples_or_no_outputs(backend, either_mode):
    call, inputs = problem(batch=0)
    out, *grads = results(dp_kernels, call, inputs, backend)
    assert out.shape == (0, 6, 4, 5)
    assert_close(grads, [torch.zeros_like(t).double() for t in inputs])
    call, inputs = problem(outputs=0)
    out, *grads = results(dp_kernels, call, inputs, backend)
    assert out.shape == (2, 0, 4, 5)
    assert_close(grads, [torch.zeros_like(t).double() for t in inputs])


LAYOUTS = {
    "channels last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: torch.cat([t, t], dim=1)[:, t.shape[1] :],
    "expanded": lambda t: t[:1, :1, :1, :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_the_results_layout(layout, backend):
    call, inputs = problem(kernel=(1, 2))
    inputs = [t.to(backend) for t in inputs]
    leaves = [(LAYOUTS[layout](t) if t.dim() == 4 else t).requires_grad_() for t in inputs]
    out = call(dp_kernels, *leaves)
    want = call(reference, *leaves)
    order = torch.channels_last if layout == "channels last" else torch.contiguous_format
    assert out.is_contiguous(memory_format=order)
    upstream = LAYOUTS[layout](torch.randn_like(out))
    got = out, *torch.autograd.grad(out, leaves, upstream)
    assert_close(got, (want, *torch.autograd.grad(want, leaves, upstream)), rtol=1e-4, atol=1e-4)


def test_a_batch_that_is_copied_in_several_rounds():
    assert_matches_reference(*problem(5, 64, 2, (100, 150), stride=9))


@pytest.mark.parametrize("wanted", range(5))
def test_each_gradient_alone(wanted, backend):
    call, inputs = problem(**POINT)
    inputs = [t.to(backend) for t in inputs]
    leaf = inputs[wanted].requires_grad_()
    got, want = (torch.autograd.grad(call(x, *inputs).sum(), leaf) for x in (dp_kernels, reference))
    assert_close(got, want)


def test_the_backward_kernel_alone():
    call, (input, offset, weight, bias, mask) = problem(padding=1)
    leaves = [t.requires_grad_() for t in (input, offset, mask, weight)]
    out = call(torchvision.ops, input, offset, weight, bias, mask)
    upstream = torch.randn_like(out)
    want = torch.autograd.grad(out, leaves, upstream)
    with torch.no_grad():
        gradients = partial(deform_conv2d_gradients, upstream, input, offset, weight, 1, 1, 1)
        assert_close(gradients(mask), want, rtol=1e-4, atol=1e-4)
        assert [t is None for t in gradients(mask, wants_inputs=False)] == [True] * 3 + [False]
        assert [t is None for t in gradients(None, wants_weight=False)] == [False] * 2 + [True] * 2
        with pytest.raises(ValueError, match="grad must have shape"):
            deform_conv2d_gradients(upstream[:1], input, offset, weight, 1, 1, 1, mask)


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    case = problem(7, 150, 40, (12, 20))
    runs = [on_threads(count, lambda: results(dp_kernels, *case)) for count in (1, 2, 3, 7)]
    assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


@on_a_gpu
@pytest.mark.real_gpu
def test_deterministic_sums_are_right_at_any_scale_and_ignore_their_order(backend, either_mode):
    call, inputs = problem(1, 2, 1, (4, 9), (1, 2))
    inputs[2] *= torch.tensor([1e-20, 1e20])[:, None, None]
    want = results(torchvision.ops, call, inputs, dtype=torch.float64)[1]
    grads = []
    for pixels in (16, 64):  # Other tiles add the same terms in another order.
        with tables.overridden({"conv_bwd_inputs 32-bit": [pixels, 16, 16, 4, 1]}):
            grads.append(results(dp_kernels, call, inputs, backend)[1])
    assert_close(grads, [want] * 2, rtol=1e-4, atol=0)
    assert torch.equal(*grads) == torch.are_deterministic_algorithms_enabled()


@on_a_gpu
@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_gradient_that_is_not_finite_reaches_the_input(bad, backend, either_mode):
    call, inputs = problem(**POINT)
    inputs[1].fill_(0.5)
    leaves = [t.to(backend).requires_grad_() for t in inputs]
    upstream = torch.ones(1, 6, 5, 7, device=backend)
    upstream[0, 0, 2, 3] = bad
    (grad,) = torch.autograd.grad(call(dp_kernels, *leaves), leaves[0], upstream)
    assert not grad[:, :, 2:4, 3:5].isfinite().any()
    assert int(grad.isfinite().sum()) == grad.numel() - 4 * 4


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"offset": torch.zeros(2, 12, 5, 7)}, r"offset must have shape .*Ho=4, Wo=5"),
        ({"offset": torch.zeros(2, 10, 4, 5)}, "offset must have G·12 channels"),
        ({"offset": torch.zeros(2, 36, 4, 5)}, "G divides the 4 channels"),
        ({"mask": torch.zeros(2, 12, 4, 5)}, "mask must have shape .*G·K=6"),
        ({"weight": torch.zeros(6, 3, 2, 3)}, "weight must have shape"),
        ({"weight": torch.zeros(6, 1, 2, 3)}, "groups divides O"),
        ({"weight": torch.zeros(6, 0, 2, 3)}, "weight must have channels and taps"),
        ({"weight": torch.zeros(6, 4, 2, 3).double()}, "one dtype"),
        ({"bias": torch.zeros(5)}, "bias must have shape"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 2**40}, "stride must be at most"),
        ({"padding": (1, 1, 1)}, "padding must be one integer or two"),
        ({"padding": "same"}, "padding must be one integer or two"),
        ({"padding": 2**21}, "padded sides up to"),
        ({"dilation": 1.0}, "dilation must be an integer"),
        ({"dilation": 4}, "weight spans 9 pixels"),
    ],
)
def test_a_wrong_argument_is_named(change, says):
    arguments = dict(zip(("input", "offset", "weight", "bias", "mask"), problem()[1], strict=True))
    with pytest.raises((TypeError, ValueError), match=f"deform_conv2d: .*{says}"):
        deform_conv2d(**arguments | change)


@pytest.mark.parametrize("bias", [False, True])
def test_the_layer_is_torchvisions(bias):
    options = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2, "bias": bias}
    layers = []
    for kind in (DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(0)
        layers.append(kind(4, 6, (2, 3), **options))
    ours, theirs = layers
    assert_close(ours.state_dict(), theirs.state_dict())
    inputs = torch.randn(2, 4, 5, 7), torch.randn(2, 12, 3, 5), torch.rand(2, 6, 3, 5)
    assert_close(ours(*inputs), theirs(*inputs))
    assert_close(ours(*inputs[:2]), theirs(*inputs[:2]))
    assert "kernel_size=(2, 3), stride=(2, 1)" in repr(ours)
    for layer in layers:
        torch.manual_seed(1)
        layer.reset_parameters()
    assert_close(ours.state_dict(), theirs.state_dict())
