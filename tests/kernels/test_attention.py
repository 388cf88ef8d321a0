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
    skip_interpreted_bfloat16,
    with_gradients,
)


def operands(batch=2, heads=2, queries=37, keys=45, width=16):
    return [torch.randn(batch, heads, n, width) for n in (queries, keys, keys)]


def plain(ops, q, k, v):
    return ops.attention(q, k, v)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 2, 37, 45, 16),
        (1, 1, 70, 3, 24),
        (1, 2, 1, 1, 1),
        (1, 1, 33, 40, 128),
        (1, 2, 128, 128, 32),
        (1, 1, 64, 64, 16),
        (1, 1, 70, 131, 48),
        (0, 2, 4, 4, 16),
        (1, 2, 0, 4, 16),
        (1, 2, 4, 0, 16),
    ],
)
def test_values_and_gradients(shape, backend):
    assert_matches_reference(plain, operands(*shape), backend)


def test_float64():
    assert_matches_reference(plain, operands(), dtype=torch.float64)


def sdpa_in_windows(qkv, heads, window):
    """Computes global attention, with the pixels of other windows masked out."""
    q, k, v = qkv.flatten(2).unflatten(1, (3, heads, -1)).mT.contiguous().unbind(1)
    places = torch.cartesian_prod(*(torch.arange(n, device=qkv.device) for n in qkv.shape[2:]))
    same = (places[:, None] // window == places // window).all(dim=-1)
    out = F.scaled_dot_product_attention(q, k, v, same)
    return out.mT.flatten(1, 2).unflatten(2, qkv.shape[2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("spread", "mean"), [(1, 0), (8, 0), (1, 6)])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(40, 80, 32), (128, 320, 32), (70, 150, 64)]
)
@pytest.mark.real_gpu
def test_half_precision(queries, keys, width, spread, mean, dtype, backend, request):
    skip_interpreted_bfloat16(request, dtype)
    inputs = [t * spread + mean for t in operands(1, 1, queries, keys, width)]
    rival = F.scaled_dot_product_attention
    assert_as_accurate_as(dp_kernels.attention, rival, inputs, backend, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("spread", "mean"), [(1, 0), (8, 0), (1, 6)])
@pytest.mark.parametrize(("size", "window"), [((16, 32), 16), ((19, 18), 17)])
@pytest.mark.real_gpu
def test_windows_in_half_precision(size, window, spread, mean, dtype, backend, request):
    skip_interpreted_bfloat16(request, dtype)
    ours, rival = (
        partial(op, heads=1, window=window) for op in (dp_kernels.window_attention, sdpa_in_windows)
    )
    assert_as_accurate_as(ours, rival, [torch.randn(1, 96, *size) * spread + mean], backend, dtype)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "heads", "window"),
    [
        ((2, 48, 8, 16), 1, 8),
        ((2, 30, 5, 7), 2, 4),
        ((1, 24, 11, 13), 1, 9),
        ((1, 9, 3, 9), 1, 5),
        ((2, 18, 6, 5), 2, 6),
        ((1, 6, 2, 3), 2, 1),
        ((0, 6, 4, 4), 1, 2),
        ((1, 6, 0, 4), 1, 2),
    ],
)
def test_windows(shape, heads, window, layout, backend):
    def call(ops, qkv):
        return ops.window_attention(qkv.contiguous(memory_format=layout), heads, window)

    assert_matches_reference(call, [torch.randn(shape)], backend)


@given(st.tuples(*[st.integers(1, 11)] * 3), st.integers(1, 12), st.sampled_from([1, 300, 2**21]))
def test_any_windows_in_any_portions_against_masked_attention(monkeypatch, shape, window, values):
    monkeypatch.setattr("dp_kernels.cpu.attention.WINDOW_VALUES", values)
    qkv = [torch.randn(shape[0], 12, *shape[1:])]
    ours, plain, masked = (
        with_gradients(partial(op, heads=2, window=window), qkv, torch.float64)
        for op in (dp_kernels.window_attention, reference.window_attention, sdpa_in_windows)
    )
    assert_close([ours, plain], [masked, masked])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("keys", [1, 5, 40])
def test_nan_shows_in_the_rows_that_it_reaches(keys, backend):
    q, k, v = (t.to(backend) for t in operands(keys=keys))
    q[0, 0, 3, 1] = k[1, 1, 0, 2] = torch.nan
    assert torch.equal(dp_kernels.attention(q, k, v).isnan(), reference.attention(q, k, v).isnan())


@pytest.mark.parametrize("scale", [-0.7, 0, 3])
def test_any_scale(scale, backend):
    inputs = operands(1, 1)
    assert_matches_reference(lambda ops, *x: ops.attention(*x, scale=scale), inputs, backend)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("keys", [45, 140])
def test_scores_that_are_all_very_negative(keys, backend):
    q, k, v = operands(1, 1, keys=keys)
    q[..., 0], k[..., 0] = 30, -30  # a padded key's score of 0 would overflow beside these
    got = with_gradients(dp_kernels.attention, [q, k, v], torch.float32, backend)
    want = with_gradients(reference.attention, [q, k, v], torch.float64)
    assert_close(got, want, rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("tokens", [256, 1000, 1024])
@pytest.mark.real_gpu
def test_the_large_gpu_blocks_are_deterministic(tokens, width):
    inputs, dtype = operands(16, 8, tokens, tokens, width), torch.bfloat16
    assert_as_accurate_as(
        dp_kernels.attention, F.scaled_dot_product_attention, inputs, "cuda", dtype
    )
    first, second = (with_gradients(dp_kernels.attention, inputs, dtype, "cuda") for _ in "12")
    assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [300, 384])
def test_the_large_gpu_blocks(tokens, interpreter, monkeypatch):
    monkeypatch.setattr("dp_kernels.triton.attention.MIN_PROGRAMS", 0)
    assert_matches_reference(plain, operands(1, 1, tokens, tokens), dtype=torch.float16)


def test_large_logits(backend):
    q, k, v = (t.round() for t in operands())  # whole numbers, so that the logits are exact
    out = dp_kernels.attention(*(t.to(backend) for t in (q, k, v)), scale=16).cpu()
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=16)
    assert_close(out, want.float())


@pytest.mark.parametrize("keys", [45, 140])
def test_ignored_keys_may_hold_anything(keys, backend):
    lengths = torch.tensor([0, 1, 33, 33, 999], dtype=torch.int32)
    q, k, v = operands(batch=5, heads=1, keys=keys)
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = float("nan")

    def ragged(ops, q, k, v):
        return ops.attention(q, k, v, scale=0.4, key_lengths=lengths.to(q.device))

    assert_matches_reference(ragged, [q, k, v], backend)
    out = ragged(dp_kernels, q.to(backend), k.to(backend), v.to(backend)).cpu()
    assert not out[0].any()
    assert_close(
        out[2], F.scaled_dot_product_attention(q[2], k[2, :, :33], v[2, :, :33], scale=0.4)
    )


@pytest.mark.parametrize("order", [(2, 0, 3, 1, 4), (2, 0, 3, 4, 1)])
def test_views_of_a_fused_projection(order, backend):
    qkv = torch.randn(2, 20, 3, 2, 16)
    assert_matches_reference(lambda ops, x: ops.attention(*x.permute(order)), [qkv], backend)


def test_broadcast_operands_and_gradient(backend):
    def shared_keys(ops, q, k, v):
        return ops.attention(q, k[:, :1].expand_as(k), v[:1].expand_as(v)).sum()

    assert_matches_reference(shared_keys, operands(), backend)
