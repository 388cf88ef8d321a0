"""Attention's CUDA kernels, in the emulator and on a GPU."""

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels import reference
from tests.kernels.helpers import assert_matches_reference, with_gradients

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def tokens(queries, keys, batch=1, heads=1):
    return [torch.randn(batch, heads, count, 32) for count in (queries, keys, keys)]


def attending(lengths=None, **options):
    def call(ops, q, k, v):
        given = None if lengths is None else torch.tensor(lengths, device=q.device).int()
        return ops.attention(q, k, v, key_lengths=given, **options)

    return call


@each_dtype
@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (129, 161), (290, 131), (140, 530)])
def test_values_and_gradients(queries, keys, dtype, tensor_cores):
    assert_matches_reference(attending(), tokens(queries, keys), tensor_cores, dtype)


@pytest.mark.parametrize("lengths", [[200, 0, 7], [300, -1, 257]], ids=str)
def test_keys_beyond_their_length_may_hold_anything(lengths, tensor_cores):
    inputs = [t.half() for t in tokens(130, lengths[0], batch=3)]
    call = attending(lengths, scale=0.3)
    want = with_gradients(lambda *x: call(reference, *x), inputs, torch.float64)
    for b, length in enumerate(lengths):
        inputs[1][b, :, max(length, 0) :] = float("nan")
        inputs[2][b, :, max(length, 0) :] = float("inf")
    got = with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.half, tensor_cores)
    assert_close(got, want, rtol=4e-3, atol=8e-3)
    assert not any(t[1].any() for t in got)


@each_dtype
@pytest.mark.parametrize("trend", ["rising", "falling", "sharp", "far below zero"])
def test_scores_that_leave_the_first_maximum_far_behind(trend, dtype, tensor_cores):
    q, k, v = tokens(130, 300)
    offsets = {
        "rising": torch.linspace(-30, 30, 300),
        "falling": torch.linspace(30, -30, 300),
        "sharp": 15 * torch.randn(300),
        "far below zero": torch.full((300,), -60.0),
    }
    q[..., 0] = 16
    k[..., 0] = offsets[trend]
    assert_matches_reference(attending(), [q, k, v], tensor_cores, dtype)


def test_a_key_that_is_not_finite_spoils_only_its_head(tensor_cores):
    q, k, v = (t.to(tensor_cores, torch.bfloat16) for t in tokens(130, 260, heads=2))
    want = dp_kernels.attention(q, k, v)
    k[0, 1, 200, 5] = float("nan")
    got = dp_kernels.attention(q, k, v)
    assert got[0, 1].isnan().all() and torch.equal(got[0, 0], want[0, 0])


def test_heads_that_lie_side_by_side_or_are_shared(tensor_cores):
    def call(ops, q, kv):
        k, v = kv.expand(2, 2, -1, -1).chunk(2, dim=3)
        return ops.attention(q.transpose(1, 2), k, v)

    inputs = torch.randn(2, 130, 2, 32), torch.randn(2, 1, 140, 64)
    assert_matches_reference(call, inputs, tensor_cores, torch.bfloat16)


@pytest.mark.parametrize(
    ("batch", "heads", "size", "window"),
    [(2, 2, (16, 17), 16), (1, 1, (19, 30), 13), (1, 1, (21, 23), 18), (1, 2, (9, 31), 40)],
    ids=str,
)
def test_windows(batch, heads, size, window, tensor_cores):
    def call(ops, qkv):
        out = ops.window_attention(qkv.movedim(-1, 1), heads, window)
        return out.movedim(1, -1).clone()

    qkv = torch.randn(batch, *size, 96 * heads)
    assert_matches_reference(call, [qkv], tensor_cores, torch.half)


def test_short_sequences_repeat_bit_for_bit(tensor_cores):
    inputs = tokens(130, 256)
    torch.use_deterministic_algorithms(True)
    try:
        results = [
            with_gradients(dp_kernels.attention, inputs, torch.half, tensor_cores) for _ in range(2)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(*results, rtol=0, atol=0)
