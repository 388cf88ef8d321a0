import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from tests.kernels.helpers import assert_matches_reference, skip_interpreted_bfloat16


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
        (0, 2, 4, 4, 16),
        (1, 2, 0, 4, 16),
        (1, 2, 4, 0, 16),
    ],
)
def test_values_and_gradients(shape, backend):
    assert_matches_reference(plain, operands(*shape), backend)


def test_float64():
    assert_matches_reference(plain, operands(), dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, backend, request):
    skip_interpreted_bfloat16(request, dtype)
    assert_matches_reference(plain, operands(keys=80, width=32), backend, dtype)


def test_large_logits(backend):
    q, k, v = (t.round() for t in operands())  # whole numbers, so that the logits are exact
    out = dp_kernels.attention(*(t.to(backend) for t in (q, k, v)), scale=16).cpu()
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=16)
    assert_close(out, want.float())


def test_ignored_keys_may_hold_anything(backend):
    lengths = torch.tensor([0, 1, 33, 99])
    q, k, v = operands(batch=4)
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
