from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from dp_kernels import reference
from dp_kernels.cpu.isa import Isa, set_limit
from tests.kernels.helpers import (
    assert_as_accurate_as,
    assert_matches_reference,
    choosing,
    skip_interpreted_bfloat16,
    with_gradients,
)
from tests.kernels.isa import each_dtype, on_threads, skip_without


@pytest.fixture(autouse=True)
def _our_own_kernels():
    with choosing("cuda"):
        yield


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
    # One head's error is mostly a few terms', so a GPU's back ends differ twofold by chance.
    heads = 16 if backend == "cuda" else 1
    inputs = [t * spread + mean for t in operands(1, heads, queries, keys, width)]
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


@given(st.tuples(*[st.integers(1, 11)] * 3), st.integers(1, 12))
def test_any_windows_against_masked_attention(shape, window):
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
@pytest.mark.parametrize(
    ("kernel", "width"), [("cuda", 32), *(("triton", width) for width in (16, 32, 64, 128))]
)
@pytest.mark.parametrize("tokens", [256, 1000, 1024])
@pytest.mark.real_gpu
def test_the_large_gpu_blocks_on_a_gpu(kernel, tokens, width, either_mode):
    inputs, dtype = operands(16, 8, tokens, tokens, width), torch.bfloat16
    with choosing(kernel):
        assert_as_accurate_as(
            dp_kernels.attention, F.scaled_dot_product_attention, inputs, "cuda", dtype
        )
        if torch.are_deterministic_algorithms_enabled():
            results = [
                with_gradients(dp_kernels.attention, inputs, dtype, "cuda") for _ in range(2)
            ]
            assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [300, 384])
def test_the_large_gpu_blocks(tokens, interpreter, monkeypatch):
    monkeypatch.setattr("dp_kernels.triton.attention_plan.MIN_PROGRAMS", 0)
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


def assert_accurate(ours, plain, rival, inputs, dtype):
    """Compares with `plain` in float64, or in half precision with the error of torch's `rival`."""
    if dtype.itemsize == 2:
        assert_as_accurate_as(ours, rival, inputs, "cpu", dtype)
    else:
        choices = {dp_kernels: ours, reference: plain}
        assert_matches_reference(lambda ops, *x: choices[ops](*x), inputs, dtype=dtype)


@each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (2, 2, 1, 131, 20),  # One query.
        (2, 1, 3, 70, 33),
        (1, 2, 49, 49, 7),  # A head that is narrower than a vector, and odd.
        (1, 2, 96, 128, 32),  # Whole blocks, whose keys are read in place.
        (2, 1, 111, 197, 40),
        (1, 1, 130, 65, 130),
        (1, 1, 530, 67, 24),  # The backward splits these queries among tasks.
    ],
    ids=str,
)
def test_each_instruction_set(shape, dtype, isa):
    ops = dp_kernels.attention, reference.attention, F.scaled_dot_product_attention
    assert_accurate(*ops, operands(*shape), dtype)


@each_dtype
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("size", "window"), [((9, 16), 7), ((13, 35), 18), ((23, 25), 23)])
def test_windows_on_each_instruction_set(size, window, layout, dtype, isa):
    ops = dp_kernels.window_attention, reference.window_attention, sdpa_in_windows
    qkv = torch.randn(1, 3 * 19, *size).contiguous(memory_format=layout)
    assert_accurate(*(partial(op, heads=1, window=window) for op in ops), [qkv], dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("spread", "mean"), [(8, 0), (1, 6)])
def test_large_half_precision_scores_on_each_instruction_set(spread, mean, dtype, isa):
    """With a large mean, a head's error in grad_k is mostly one random rounding of its output.

    That holds for torch too, so the comparison needs many heads to say anything about accuracy.
    """
    inputs = [t * spread + mean for t in operands(1, 16, 100, 150, 32)]
    rival = F.scaled_dot_product_attention
    assert_as_accurate_as(dp_kernels.attention, rival, inputs, "cpu", dtype)


@each_dtype
@pytest.mark.parametrize("queries", [1, 21, 520])
@pytest.mark.parametrize("adjacent", [True, False], ids=["adjacent channels", "spaced channels"])
def test_memory_beside_the_tokens_has_no_effect(adjacent, queries, dtype, isa):
    """The ignored keys, and the gaps between the strided inputs' values, hold zeros or NaN."""
    lengths, inputs = torch.tensor([0, 1, 67, 69]), operands(4, 1, queries, 69, 11)

    def call(filler, ops, q, k, v):
        ignored = (torch.arange(69) >= lengths[:, None])[:, None, :, None]
        q, k, v = (
            F.pad(t, (1, 3), value=filler)[..., 1:-3]
            for t in (q, k.masked_fill(ignored, filler), v.masked_fill(ignored, filler))
        )
        if not adjacent:
            k = F.pad(k.mT, (0, 2), value=filler).mT[:, :, :-2]
            v = torch.stack([v, torch.full_like(v, filler)], dim=-1)[..., 0]
        return ops.attention(q, k, v, key_lengths=lengths)

    got, want = (
        with_gradients(partial(call, x, dp_kernels), inputs, dtype) for x in (torch.nan, 0)
    )
    assert_close(got, want, rtol=0, atol=0)
    if dtype.itemsize > 2:
        assert_matches_reference(partial(call, torch.nan), inputs, dtype=dtype)


@each_dtype
@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("spoiled", range(3), ids="qkv".__getitem__)
def test_a_value_that_is_not_finite_spreads_as_in_the_reference(
    spoiled, value, queries, dtype, isa
):
    inputs = [t.to(dtype) for t in operands(1, 2, queries, 71, 5)]
    inputs[spoiled][0, 0, -1, 2] = value
    got, want = (ops.attention(*inputs) for ops in (dp_kernels, reference))
    assert torch.equal(got.isfinite(), want.isfinite())


@pytest.mark.parametrize("scale", [1e-45, 1e-20, 1e12, 1e30])
def test_extreme_scales_give_finite_and_right_results(scale, isa):
    inputs = operands(1, 1, 20, 70, 8)
    got = with_gradients(partial(dp_kernels.attention, scale=scale), inputs, torch.float32)
    want = with_gradients(partial(reference.attention, scale=scale), inputs, torch.float64)
    assert all(t.isfinite().all() for t in got)
    assert_close(got[::3], want[::3], rtol=0, atol=1e-5)  # The output and the gradient of v.


def test_huge_scores_of_single_queries_keep_the_gradients_finite(isa):
    got = with_gradients(
        partial(dp_kernels.attention, scale=1e12), operands(4, 4, 1), torch.float32
    )
    assert all(t.isfinite().all() for t in got)


@each_dtype
@pytest.mark.parametrize("queries", [1, 2, 4, 5])
def test_the_weights_of_huge_scores_still_sum_to_one_in_the_backward(queries, dtype, isa):
    """Each query's output is one value, so the gradient of v counts the queries that chose it."""
    q, k, v = (t.to(dtype) for t in operands(2, 4, queries, 131, 40))
    lengths, v = torch.tensor([131, 70]), v.requires_grad_()
    got, want = (
        torch.autograd.grad(ops.attention(*given, scale=1e17, key_lengths=lengths).sum(), v)
        for ops, given in ((dp_kernels, (q, k, v)), (reference, (t.double() for t in (q, k, v))))
    )
    assert_close(got, want)


@pytest.mark.parametrize("scale", [0.1, 1, 10, 1e3, 1e5])
def test_a_single_querys_weights_are_accurate_at_any_scale(scale, isa):
    q, k, v = operands(4, 4, 1, 131, 40)
    out = dp_kernels.attention(q, k, v.requires_grad_(), scale=scale)
    sums = torch.autograd.grad(out.sum(), v)[0].sum(dim=2)
    assert_close(sums, torch.ones_like(sums), rtol=0, atol=1e-4)


@pytest.mark.parametrize("queries", [1, 37])
def test_a_first_block_of_infinitely_low_scores_is_ignored(queries, isa):
    q, k, v = operands(1, 1, queries, 150)
    q[..., 0], k[:, :, :100, 0] = 1, -torch.inf
    assert_close(dp_kernels.attention(q, k, v), reference.attention(q, k, v))


@pytest.mark.parametrize(
    ("lower", "higher", "dtype"),
    [(Isa.BASELINE, Isa.AVX2, torch.float32), (Isa.AVX512, Isa.AVX512_BF16, torch.bfloat16)],
)
def test_the_instruction_set_limit_takes_effect(lower, higher, dtype, request):
    """Fused multiply-adds and bfloat16 products each change the rounding."""
    skip_without(higher)
    inputs, results = [t.to(dtype) for t in operands()], []
    request.addfinalizer(set_limit)
    for limit in lower, higher:
        set_limit(limit)
        results.append(dp_kernels.attention(*inputs))
    assert not torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (dp_kernels.attention, [(1, 2, 800, 16), (1, 2, 150, 16), (1, 2, 150, 16)]),
        (dp_kernels.attention, [(50, 4, 30, 16)] * 3),
        (partial(dp_kernels.window_attention, heads=1, window=24), [(1, 48, 26, 41)]),
    ],
    ids=["long", "many", "windows"],
)
def test_results_do_not_depend_on_the_number_of_threads(function, shapes, dtype):
    run = partial(with_gradients, function, [torch.randn(shape) for shape in shapes], dtype)
    assert_close(on_threads(1, run), on_threads(5, run), rtol=0, atol=0)


def test_the_callers_subnormal_numbers_survive_a_call():
    dp_kernels.attention(*operands())
    assert torch.tensor(1e-38) * 0.01 > 0
