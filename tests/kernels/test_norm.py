from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from dp_kernels import group_norm, group_norm_silu, reference
from tests.kernels.helpers import (
    assert_as_accurate_as,
    assert_matches_reference,
    require_memory,
    skip_interpreted_bfloat16,
    with_gradients,
)
from tests.kernels.isa import each_dtype, on_threads
from tests.marks import slow_on_cpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton warns of overflow.
layouts = pytest.mark.parametrize(
    "channels_first", [True, False], ids=["contiguous", "channels-last"]
)
with_and_without_input_bias = pytest.mark.parametrize(
    "biased", [False, True], ids=["unbiased", "biased"]
)


def in_layout(x, channels_first):
    return x if channels_first else x.movedim(1, -1).contiguous().movedim(-1, 1)


def problem(shape, groups, channels_first, biased=False):
    """Returns a call for `assert_matches_reference`, and its inputs.

    They are x, the weight, the bias, the scale, the shift and, if `biased`, the input's bias.
    """

    def call(ops, x, weight, bias, scale, shift, input_bias=None):
        options = {"scale": scale, "shift": shift, "input_bias": input_bias}
        return ops.group_norm_silu(in_layout(x, channels_first), groups, weight, bias, **options)

    sizes = [shape, shape[1:2], shape[1:2], shape[:2], shape[:2]]
    if biased:
        sizes.append(shape[1:2])
    return call, [torch.randn(size) for size in sizes]


def assert_within_float32_rounding(got, want):
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


@layouts
@with_and_without_input_bias
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 64, 9, 15), 8),
        ((3, 6, 5), 2),
        ((1, 70, 3, 2, 11), 1),
        ((2, 5, 40, 31), 5),
        ((2, 300, 2, 2), 25),
        ((3, 12), 2),
        ((0, 4, 3, 3), 2),
    ],
)
def test_values_and_gradients(shape, groups, biased, channels_first, backend):
    if biased and groups == shape[1]:
        pytest.skip("a group of one channel cancels its bias, which another test checks")
    assert_matches_reference(*problem(shape, groups, channels_first, biased), backend)


@layouts
@each_dtype
@with_and_without_input_bias
@pytest.mark.parametrize("silu", [True, False], ids=["silu", "plain"])
@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 38, 3), 2), ((2, 64, 11, 13), 8), ((1, 6, 67, 67), 3)], ids=str
)
def test_each_instruction_set(shape, groups, silu, biased, dtype, channels_first, isa):
    call, inputs = problem(shape, groups, channels_first, biased)

    def plain(ops, x, weight, bias, input_bias=None):
        x = in_layout(x, channels_first)
        return ops.group_norm(x, groups, weight, bias, input_bias=input_bias)

    if silu:
        assert_matches_reference(call, inputs, dtype=dtype)
    else:
        assert_matches_reference(plain, inputs[:3] + inputs[5:], dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_instruction_set_rounds_as_torch_does(dtype, isa):
    """With x = 0 the result is the bias. Half of these values lie on or next to a tie."""
    exact = torch.randn(500).to(dtype)
    ties = (exact.float() + exact.nextafter(exact.new_tensor(9)).float()) / 2
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 3.4e38, 1e-7, 0])
    bias = torch.cat([torch.randn(1000), ties, ties * (1 + 2e-7), special])
    y = group_norm(torch.zeros(1, len(bias), dtype=dtype), 1, None, bias)
    assert_close(y[0], bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@layouts
def test_a_gpu_program_takes_several_tiles(channels_first, interpreter, monkeypatch):
    monkeypatch.setattr("dp_kernels.triton.norm.MAX_SPLITS", 2)
    assert_matches_reference(*problem((1, 24, 51, 47), 3, channels_first, biased=True))


@pytest.mark.parametrize(("shape", "groups"), [((1, 74, 61, 43), 2), ((11, 4, 3), 2)], ids=str)
def test_a_reduction_takes_several_tiles(shape, groups, backend):
    """On a GPU, the first has over 32 splits and channels a group, and the second 8 samples."""
    assert_matches_reference(*problem(shape, groups, channels_first=False, biased=True), backend)


@given(
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 40),
    st.integers(2, 2500),
    st.booleans(),
    st.booleans(),
)
def test_any_sizes(batch, groups, width, pixels, channels_first, biased):
    call, inputs = problem((batch, groups * width, pixels), groups, channels_first, biased)
    assert_matches_reference(call, inputs, dtype=torch.float64)


@pytest.mark.parametrize("present", [(), ("weight", "shift"), ("bias", "scale"), ("input_bias",)])
def test_parameters_are_optional_and_may_be_strided(present, backend):
    def call(ops, x, table):
        given = {"weight": table[0, :, 0], "bias": table[1, :, 0], "scale": table[..., 1]}
        given |= {"shift": table[..., 2], "input_bias": table[0, :, 3]}
        chosen = {name: value if name in present else None for name, value in given.items()}
        return ops.group_norm_silu(x, 2, **chosen, eps=0.1) + 0 * table.sum()

    assert_matches_reference(call, [torch.randn(2, 8, 3, 5), torch.randn(2, 8, 4)], backend)


@layouts
def test_without_silu_and_in_the_layout_given(channels_first, backend):
    x = torch.randn(2, 12, 7, 5)
    inputs = [x if channels_first else x.to(memory_format=torch.channels_last), *torch.randn(2, 12)]
    assert_matches_reference(lambda ops, x, *rest: ops.group_norm(x, 3, *rest), inputs, backend)
    assert group_norm(inputs[0].to(backend), 3, None, None).stride() == inputs[0].stride()
    assert group_norm(inputs[0].to(backend)[:, :6], 3, None, None).is_contiguous() == channels_first


@layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (100, 1), (3000, 500)])
@with_and_without_input_bias
def test_half_precision(biased, mean, spread, dtype, channels_first, backend, request):
    skip_interpreted_bfloat16(request, dtype)
    call, (x, *rest) = problem((2, 32, 12, 20), 4, channels_first, biased)
    ours, rival = (lambda *given, ops=ops: call(ops, *given) for ops in (dp_kernels, reference))
    assert_as_accurate_as(ours, rival, [x * spread + mean, *rest], backend, dtype)


@layouts
@pytest.mark.parametrize(("mean", "corner"), [(1e6, 0), (0, 1e3)])
@with_and_without_input_bias
def test_neither_a_large_mean_nor_an_outlier_costs_accuracy(
    biased, mean, corner, channels_first, backend
):
    call, inputs = problem((1, 16, 60, 70), 2, channels_first, biased)
    inputs[0] += mean
    inputs[0][..., 0, 0] += corner
    got = with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.float32, backend)
    want = with_gradients(lambda *x: call(reference, x[0] - mean, *x[1:]), inputs, torch.float64)
    assert_within_float32_rounding(got, want)


@layouts
@pytest.mark.parametrize("cancels", [False, True], ids=["shared", "cancelling the means of x"])
def test_a_large_input_bias_costs_no_accuracy(cancels, channels_first, backend):
    call, inputs = problem((2, 16, 20, 30), 2, channels_first, biased=True)
    if cancels:
        means = 1e6 * torch.randn(16)
        inputs[0] += means[:, None, None]
        inputs[5] -= means
    else:
        inputs[5] += 1e6

    def exact(x, *rest):
        """The mean is removed first, since torch's own gradients lose digits to a large one."""
        return call(reference, x if cancels else x - 1e6, *rest)

    got = with_gradients(partial(call, dp_kernels), inputs, torch.float32, backend)
    assert_within_float32_rounding(got, with_gradients(exact, inputs, torch.float64))


@layouts
def test_a_group_of_one_channel_cancels_its_input_bias(channels_first, backend):
    call, inputs = problem((2, 5, 40, 31), 5, channels_first, biased=True)
    *got, grad_input_bias = with_gradients(
        partial(call, dp_kernels), inputs, torch.float32, backend
    )
    want = with_gradients(partial(call, reference), inputs[:5], torch.float64)
    assert_within_float32_rounding(got, want)
    assert grad_input_bias.norm() <= 1e-5 * want[3].norm()


def test_the_input_bias_is_a_convolutions(backend):
    def call(ops, image, kernel, bias):
        if ops is reference:
            return F.group_norm(F.conv1d(image, kernel, bias), 2)
        x = F.conv1d(image.double(), kernel.double()).to(image.dtype)  # A GPU would use TF32.
        return ops.group_norm(x, 2, None, None, input_bias=bias)

    inputs = [torch.randn(2, 3, 20), torch.randn(6, 3, 3), torch.randn(6)]
    assert_matches_reference(call, inputs, backend)


def test_silu_is_right_over_its_whole_range(backend):
    assert_silu_is_right(backend)


def test_silu_is_right_on_each_instruction_set(isa):
    assert_silu_is_right("cpu")


def assert_silu_is_right(backend):
    shift = torch.cat([torch.linspace(-110, 110, 501), torch.tensor([-3e38, 1e30])])[None]
    x = torch.zeros(1, 503, device=backend)

    def silu(shift):
        return group_norm_silu(x.to(shift.device), 1, None, None, shift=shift)

    got = with_gradients(silu, [shift], torch.float32, backend)
    want = with_gradients(F.silu, [shift], torch.float64)
    assert_close(got[0][0, :-2], want[0][0, :-2], rtol=1e-5, atol=1e-35)
    assert_close(got, want, rtol=1e-5, atol=1e-6)


def test_nan_stays_in_its_group(backend):
    x = torch.randn(2, 6, 5, 5, device=backend).to(memory_format=torch.channels_last)
    x[1, 4, 2, 2] = torch.nan
    y = group_norm_silu(x.requires_grad_(), 2, None, None)
    for result in (y, *torch.autograd.grad(y.sum(), x)):
        assert result[1, 3:].isnan().all() and result.isnan().sum() == 75


def test_a_nan_in_the_input_bias_stays_in_its_group(backend):
    x = torch.randn(2, 6, 5, 5, device=backend).to(memory_format=torch.channels_last)
    input_bias = torch.tensor([0, 1, 2, 3, torch.nan, 5], device=backend, requires_grad=True)
    y = group_norm_silu(x, 2, None, None, input_bias=input_bias)
    (grad,) = torch.autograd.grad(y.sum(), input_bias)
    assert y[:, 3:].isnan().all() and y[:, :3].isfinite().all()
    assert grad[3:].isnan().all() and grad[:3].isfinite().all()


def test_half_activations_take_float32_parameters(backend):
    x = torch.randn(2, 8, 4, 4).to(backend, torch.float16)
    weight, bias, input_bias = (t.to(backend).requires_grad_() for t in torch.randn(3, 8))
    y = group_norm_silu(x, 2, weight, bias, input_bias=input_bias)
    want = reference.group_norm_silu(x.float(), 2, weight, bias, input_bias=input_bias)
    assert_close(y, want.half())
    assert_close(*(torch.autograd.grad(t.sum(), [weight, bias, input_bias]) for t in (y, want)))


@layouts
@pytest.mark.parametrize("shape", [(2, 24, 200, 190), (3, 24, 200, 150)], ids=str)
@with_and_without_input_bias
def test_results_repeat_with_any_number_of_threads(biased, shape, channels_first, device):
    """The second shape is large enough for the CPU's kernels to prefetch."""
    call, inputs = problem(shape, 3, channels_first, biased)
    assert_matches_reference(call, inputs, device)
    run = partial(with_gradients, partial(call, dp_kernels), inputs, torch.float32, device)
    assert_close(on_threads(1, run), on_threads(5, run), rtol=0, atol=0)


@slow_on_cpu
@pytest.mark.xdist_group("gigabytes")
def test_more_than_two_to_the_31_values(device):
    require_memory(device, 14)
    last = torch.randn(1, 64, 512, 512).to(
        device, torch.bfloat16, memory_format=torch.channels_last
    )
    y = group_norm_silu(last.expand(129, -1, -1, -1), 8, None, None)
    assert y[:-1].numel() == 2**31 and torch.equal(y[-1], y[0])
    assert_close(y[-1:], group_norm_silu(last, 8, None, None))
