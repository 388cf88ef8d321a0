"""The calls that `attention` leaves to PyTorch's scaled_dot_product_attention."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dp_kernels
from dp_kernels import reference
from dp_kernels.cuda import sdpa
from dp_kernels.tuning.tables import overridden
from tests.kernels.helpers import assert_matches_reference, choosing
from tests.kernels.test_attention_masks import masked, random_mask

pytestmark = pytest.mark.gpu


@pytest.fixture
def spy(monkeypatch):
    """The null GPU turns SDPA's fused kernels off, since the CPU cannot stand in for them."""
    monkeypatch.setattr(sdpa, "flash_sdp_enabled", lambda: True)
    monkeypatch.setattr(sdpa, "mem_efficient_sdp_enabled", lambda: True)
    plain = F.scaled_dot_product_attention
    with (
        choosing("cuda", plain_attention="sdpa"),
        mock.patch.object(F, "scaled_dot_product_attention", wraps=plain) as wrapped,
    ):
        yield wrapped


def operands(width=64, dtype=torch.bfloat16):
    return [torch.randn(2, 3, count, width).to("cuda", dtype) for count in (40, 72, 72)]


@pytest.mark.real_gpu
@pytest.mark.parametrize("scale", [None, 0.05, 0, -0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_values_and_gradients(dtype, scale, spy):
    def call(ops, *qkv):
        return ops.attention(*qkv, scale=scale)

    if scale == 0 and dtype != torch.float32:
        pytest.skip("two of the gradients are exactly zero, so PyTorch's error is no measure")
    assert_matches_reference(call, [t.cpu() for t in operands()], "cuda", dtype)
    assert spy.called


@pytest.mark.real_gpu
@pytest.mark.parametrize("kind", ["boolean", "additive"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mask_that_leaves_a_query_without_keys(dtype, kind, spy):
    mask = random_mask(kind, 2, 3, 40, 72)

    def call(ops, *inputs):
        return masked(ops.attention, mask)[0](*inputs)

    inputs = [t.cpu() for t in operands()] + masked(None, mask)[1]
    assert_matches_reference(call, inputs, "cuda", dtype)
    assert spy.called


def test_it_passes_on_dropout_and_keeps_the_masks_that_sdpa_would_copy_or_get_wrong(spy):
    q, k, v = (t.requires_grad_() for t in operands())
    terms = torch.zeros(40, 72).to(q)
    dp_kernels.attention(q, k, v, mask=terms.clone().requires_grad_())
    dp_kernels.attention(q, k, v, mask=terms.float())
    dp_kernels.attention(q, k, v, mask=terms[:, :1].contiguous())
    dp_kernels.attention(q, k, v, mask=(terms == 0).expand(2, 3, 40, 72))
    dp_kernels.attention(q, k[:, :, :64], v[:, :, :64], mask=terms[0, :64])
    dp_kernels.attention(q, k, v, dropout=1)
    assert not spy.called
    dp_kernels.attention(q, k, v, mask=terms == 0, dropout=0.25)
    assert spy.call_args.args[4] == 0.25


@pytest.mark.parametrize("entry", ["plain_attention", "plain_attention_with_gradients"])
@pytest.mark.parametrize("kind", ["no mask", "boolean", "additive", "learned"])
def test_reentrant_checkpointing_draws_twice_from_the_same_kernel(kind, entry, spy):
    """Its first pass has no gradients. SDPA and our kernels would drop different weights."""
    terms = torch.zeros(40, 72).to("cuda", torch.bfloat16).requires_grad_(kind == "learned")
    calls_sdpa = []

    def layer(*qkv):
        mask = {"no mask": None, "boolean": terms == 0}.get(kind, terms + 1)
        spy.reset_mock()
        out = dp_kernels.attention(*qkv, mask=mask, dropout=0.25)
        calls_sdpa.append(spy.called)
        return out

    with overridden({f"{entry} 16-bit 64": "ours"} if kind != "learned" else {}):
        leaves = [t.requires_grad_() for t in operands()]
        checkpoint(layer, *leaves, use_reentrant=True).sum().backward()
    assert calls_sdpa in ([True, True], [False, False])


@pytest.mark.real_gpu
def test_gradients_are_right_whatever_the_strides_of_earlier_calls(spy):
    """cuDNN keeps a plan for each shape, which must not be reused for other strides."""
    leaves = [t.requires_grad_() for t in operands()]
    upstream = torch.randn_like(leaves[0])
    want = torch.autograd.grad(reference.attention(*(t.double() for t in leaves)), leaves, upstream)
    for given in (upstream, upstream.transpose(1, 2).contiguous().transpose(1, 2), upstream):
        got = torch.autograd.grad(dp_kernels.attention(*leaves), leaves, given)
        for ours, exact in zip(got, want, strict=True):
            assert (ours - exact).float().norm() < 0.01 * exact.float().norm()
    assert spy.call_count == 3


def test_it_follows_the_entry_for_the_dtype_the_width_and_the_need_for_gradients(spy):
    def is_called(*inputs):
        spy.reset_mock()
        dp_kernels.attention(*inputs)
        return spy.called

    with overridden({"plain_attention 16-bit 64": "ours"}):
        assert not is_called(*operands(64)) and not is_called(*operands(40))
        assert is_called(*operands(72)) and is_called(*operands(64, torch.float32))
        assert is_called(*(t.requires_grad_() for t in operands(64)))
        with torch.autocast("cuda", torch.bfloat16):
            assert not is_called(*operands(64, torch.float32))


def test_it_keeps_what_sdpa_would_do_slowly_or_not_at_all(spy):
    q, k, v = operands()
    dp_kernels.attention(q, k, v, key_lengths=torch.tensor([5, 9], device="cuda"))
    dp_kernels.attention(*operands(width=61))
    dp_kernels.attention(q.mT.contiguous().mT, k, v)
    dp_kernels.attention(q, k[:, :, :0], v[:, :, :0])
    torch.use_deterministic_algorithms(True)
    try:
        dp_kernels.attention(q, k, v)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not spy.called
    dp_kernels.attention(q, k, v)
    assert spy.called


def test_a_repeated_call_notices_that_the_fused_kernel_was_switched_off(spy, monkeypatch):
    inputs = operands()
    dp_kernels.attention(*inputs)
    monkeypatch.setattr(sdpa, "flash_sdp_enabled", lambda: False)
    dp_kernels.attention(*inputs)
    assert spy.call_count == 1
