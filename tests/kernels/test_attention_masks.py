"""Attention with a mask, against PyTorch's scaled_dot_product_attention (SDPA) in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from dp_kernels import reference
from tests.kernels.helpers import (
    assert_as_accurate_as,
    assert_matches_reference,
    choosing,
    with_gradients,
)
from tests.kernels.isa import each_dtype, on_threads
from tests.kernels.test_attention import operands

# In the interpreter, the distance from the lowest float overflows to -inf, as it should.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
each_kind = pytest.mark.parametrize("kind", ["boolean", "additive"])


@pytest.fixture(autouse=True)
def _our_own_kernels():
    with choosing("cuda"):
        yield


def random_mask(kind, *shape):
    """It hides a third of the scores, and all of one query's if it has a row for each."""
    visible = torch.rand(shape) > 0.33
    if len(shape) > 1 and shape[-2] > 1:
        visible[..., 1, :] = False
    if kind == "boolean":
        return visible
    return torch.randn(shape).masked_fill(~visible, -torch.inf)


def masked(function, mask, view=lambda mask: mask):
    """Returns a function of q, k, v and any additive mask, and a list of that mask."""
    if mask.is_floating_point():
        return lambda q, k, v, terms: function(q, k, v, mask=view(terms)), [mask]
    return lambda q, k, v: function(q, k, v, mask=view(mask.to(q.device))), []


def sdpa(q, k, v, mask, scale=None):
    mask = mask.expand(*q.shape[:3], k.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def assert_matches_sdpa(qkv, mask, device="cpu", dtype=torch.float32, ops=dp_kernels, **view):
    ours, terms = masked(ops.attention, mask, **view)
    rival, _ = masked(sdpa, mask, **view)
    if dtype.itemsize == 2:
        assert_as_accurate_as(ours, rival, qkv + terms, device, dtype)
        return
    got = with_gradients(ours, qkv + terms, dtype, device)
    want = with_gradients(rival, qkv + terms, torch.float64)
    tolerance = 1e-11 if dtype == torch.float64 else 2e-5
    assert_close(got, want, rtol=tolerance, atol=tolerance)


@each_kind
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 37, 70), (2, 1, 1, 70), (2, 37, 70), (2, 1, 37, 70), (70,), (37, 1), ()],
    ids=str,
)
def test_a_mask_broadcasts(shape, kind, backend):
    assert_matches_sdpa(operands(2, 2, 37, 70), random_mask(kind, *shape), backend)


@each_kind
@pytest.mark.parametrize("shape", [(70, 136), (1, 136)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.real_gpu
def test_several_gpu_blocks(dtype, shape, kind, backend):
    assert_matches_sdpa(operands(1, 1, 70, 136), random_mask(kind, *shape), backend, dtype)


@each_kind
def test_whole_gpu_blocks_of_wide_heads(kind, backend):
    assert_matches_sdpa(operands(1, 1, 32, 64, 128), random_mask(kind, 32, 64), backend)


def test_a_gpu_program_sums_the_gradient_over_several_sequences(interpreter, monkeypatch):
    monkeypatch.setattr("dp_kernels.triton.attention_plan.MIN_PROGRAMS", 2)
    assert_matches_sdpa(operands(3, 2, 9, 20), random_mask("additive", 9, 20))
    assert "attention_bwd_mask" in interpreter


@each_dtype
@each_kind
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ((1, 2, 111, 197, 40), (2, 111, 197)),
        ((2, 2, 3, 70, 33), (2, 1, 1, 70)),
        ((1, 2, 530, 67, 7), (530, 67)),  # The backward splits these queries among tasks.
        ((1, 2, 200, 128, 32), (128,)),
    ],
    ids=str,
)
def test_each_instruction_set(sizes, shape, kind, dtype, isa):
    assert_matches_sdpa(operands(*sizes), random_mask(kind, *shape), dtype=dtype)


@each_dtype
@pytest.mark.parametrize("queries", [90, 600])
def test_blocks_that_are_all_hidden_or_all_visible(queries, dtype, isa):
    """These are skipped, or run as if there were no mask."""
    group = torch.arange(queries)[:, None] * 3 // queries
    mask = (group == torch.arange(290) // 100) & (torch.arange(290) >= 64)
    mask[:, 128:192] = True
    mask[-1] = False
    assert_matches_sdpa(operands(1, 2, queries, 290, 8), mask, dtype=dtype)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 110), st.integers(1, 140)),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from(["boolean", "additive"]),
)
def test_any_shape_and_the_reference(sizes, is_shared, kind):
    mask = random_mask(kind, *(1 if x else n for n, x in zip(sizes, is_shared, strict=True)))
    for ops in (dp_kernels, reference):
        assert_matches_sdpa(operands(*sizes, 5), mask, dtype=torch.float64, ops=ops)


@each_kind
@pytest.mark.parametrize(
    "view",
    [lambda m: m[:40, :21].mT, lambda m: m[1:43:2, 3:83:2], lambda m: m[5, :40].expand(2, 21, 40)],
    ids=["transposed", "spaced", "expanded"],
)
def test_any_strides(view, kind, backend):
    assert_matches_sdpa(operands(1, 2, 21, 40), random_mask(kind, 50, 90), backend, view=view)


@each_kind
@pytest.mark.parametrize("sizes", [(0, 2, 4, 5), (2, 0, 4, 5), (1, 2, 0, 5), (1, 2, 4, 0)], ids=str)
@pytest.mark.parametrize("axes", [1, 4])
def test_empty_inputs(axes, sizes, kind, backend):
    mask = random_mask(kind, *sizes[-axes:])
    inputs = operands(*sizes) + masked(sdpa, mask)[1]

    def call(ops, *given):
        return masked(partial(ops.attention, dropout=0.5), mask)[0](*given)

    assert_matches_reference(call, inputs, backend)


@each_kind
def test_a_query_that_sees_no_key_gives_zeros_and_gets_no_gradient(kind, backend):
    function, terms = masked(dp_kernels.attention, random_mask(kind, 9, 70))
    results = with_gradients(function, operands(1, 1, 9, 70) + terms, torch.float32, backend)
    out, grad_q = results[:2]
    assert all(t.isfinite().all() for t in results)
    assert not out[:, :, 1].any() and not grad_q[:, :, 1].any() and out[:, :, 0].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_huge_finite_terms_weighs_its_keys_evenly(low, backend):
    mask = random_mask("additive", 9, 70).clamp(min=low)
    inputs = [*operands(1, 1, 9, 70), mask]
    got, want = (
        with_gradients(masked(ops.attention, mask)[0], inputs, torch.float32, device)
        for ops, device in ((dp_kernels, backend), (reference, "cpu"))
    )
    assert_close(got, want, rtol=0, atol=1e-5)
    assert_close(got[0][:, :, 1], inputs[2].double().mean(dim=2), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(3, 1, 9, 70), (9, 70)], ids=str)
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_a_mask_beside_key_lengths(scale, shape, backend):
    lengths = torch.tensor([0, 33, 65])
    mask = random_mask("additive", *shape)
    mask[..., 65:] = torch.nan

    def ours(q, k, v, mask):
        return dp_kernels.attention(
            q, k, v, scale=scale, key_lengths=lengths.to(q.device), mask=mask
        )

    def rival(q, k, v, mask):
        exists = torch.arange(70) < lengths[:, None, None, None]
        return sdpa(q, k, v, mask.where(exists, -torch.inf), scale)

    inputs = [*operands(3, 1, 9, 70), mask]
    got = with_gradients(ours, inputs, torch.float32, backend)
    assert_close(got, with_gradients(rival, inputs, torch.float64), rtol=0, atol=1e-5)


@pytest.mark.parametrize("mask_dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_autocast_keeps_the_precision_and_the_dtype_of_a_mask(mask_dtype, isa):
    """In bfloat16, these terms would all round to 1024."""
    mask = (torch.arange(45) % 4 + 1024).to(mask_dtype).requires_grad_()
    qkv = operands()
    with torch.autocast("cpu", torch.bfloat16):
        got = dp_kernels.attention(*qkv, mask=mask)
    want = sdpa(*qkv, mask.float())
    grads = [torch.autograd.grad(out.square().sum(), mask)[0] for out in (got, want)]
    assert got.dtype == torch.bfloat16
    assert (got - want).norm() < 0.01 * want.norm()
    assert (grads[0] - grads[1]).norm() < 0.02 * grads[1].norm()


def test_only_the_mask_needs_a_gradient(backend):
    qkv = [t.to(backend) for t in operands(1, 1)]
    mask = random_mask("additive", 37, 45)
    got, want = (
        with_gradients(partial(f, *qkv), [mask], torch.float32, backend)
        for f in (masked(dp_kernels.attention, mask)[0], sdpa)
    )
    assert_close(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(530, 90), (3, 1, 1, 90), (2, 530, 90)], ids=str)
def test_a_shared_masks_gradient_does_not_depend_on_the_number_of_threads(shape):
    function, terms = masked(dp_kernels.attention, random_mask("additive", *shape))
    run = partial(with_gradients, function, operands(3, 2, 530, 90) + terms, torch.float32)
    assert_close(on_threads(1, run), on_threads(3, run), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(45, 37), (3, 1, 45), (1, 2, 2, 37, 45), (0,)], ids=str)
def test_a_mask_that_does_not_broadcast_is_named(shape):
    with pytest.raises(ValueError, match=r"attention: mask must .* \[2, 2, 37, 45\].* got"):
        dp_kernels.attention(*operands(), mask=torch.ones(shape))


def test_a_mask_of_integers_is_refused():
    with pytest.raises(TypeError, match=r"mask must be torch\.bool or .* got torch\.uint8"):
        dp_kernels.attention(*operands(), mask=torch.ones(45, dtype=torch.uint8))
