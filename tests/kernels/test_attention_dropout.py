"""Attention's dropout: its statistics, its gradients, and how it follows torch's generator."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dp_kernels
from dp_kernels import reference
from dp_kernels._core.dropout import _split_mix
from tests.kernels.helpers import assert_as_accurate_as, choosing, with_gradients
from tests.kernels.isa import each_dtype, on_threads
from tests.kernels.test_attention import operands
from tests.kernels.test_attention_masks import masked, random_mask

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

LIMIT = 4.5  # standard deviations, which one sound statistic in 150,000 exceeds


@pytest.fixture(autouse=True)
def _our_own_kernels():
    with choosing("cuda"):
        yield


def seeded(function, seed=3):
    def call(*inputs, **options):
        torch.manual_seed(seed)
        return function(*inputs, **options)

    return call


def kept_by(function, batch, heads, queries, keys, device="cpu"):
    """Reads which weights a call keeps. With an identity matrix for v, it returns its weights."""
    q = torch.zeros(batch, heads, queries, keys, device=device)
    v = torch.eye(keys, device=device).expand(batch, heads, keys, keys)
    return (function(q, v, v) != 0).cpu()


def with_kept_weights(kept, rate, q, k, v, mask=None):
    scores = q @ k.mT / math.sqrt(q.shape[3])
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    hidden = scores.isneginf().all(dim=-1, keepdim=True)
    weights = scores.masked_fill(hidden, 0).softmax(dim=-1).masked_fill(hidden, 0)
    return (weights * kept.to(q.device)) @ v / (1 - rate)


def assert_uses_one_pattern(sizes, kind, device, dtype):
    """The result and all gradients are those of the pattern that a forward is seen to use."""
    ours = seeded(partial(dp_kernels.attention, dropout=0.3))
    rival = partial(with_kept_weights, kept_by(ours, *sizes[:4], device), 0.3)
    inputs = operands(*sizes)
    if kind != "no mask":
        mask = random_mask(kind, *sizes[2:4])
        ours, terms = masked(ours, mask)
        rival, _ = masked(rival, mask)
        inputs += terms
    if dtype.itemsize == 2:
        assert_as_accurate_as(ours, rival, inputs, device, dtype)
        return
    got = with_gradients(ours, inputs, dtype, device)
    tolerance = 1e-11 if dtype == torch.float64 else 2e-5
    assert_close(got, with_gradients(rival, inputs, torch.float64), rtol=tolerance, atol=tolerance)


each_mask = pytest.mark.parametrize("kind", ["no mask", "boolean", "additive"])


@each_mask
@pytest.mark.parametrize("sizes", [(2, 2, 9, 20, 16), (1, 1, 70, 75, 16)], ids=str)
@pytest.mark.real_gpu
def test_the_gradients_match_the_pattern_of_the_forward(sizes, kind, backend):
    assert_uses_one_pattern(sizes, kind, backend, torch.float32)


@each_dtype
@each_mask
@pytest.mark.parametrize("sizes", [(2, 2, 3, 131, 20), (1, 2, 530, 67, 7)], ids=str)
def test_each_instruction_set(sizes, kind, dtype, isa):
    assert_uses_one_pattern(sizes, kind, "cpu", dtype)


@pytest.mark.real_gpu
def test_the_kernels_draw_as_the_reference_does(backend):
    got, want = (
        kept_by(seeded(partial(ops.attention, dropout=0.4)), 2, 2, 33, 40, backend)
        for ops in (dp_kernels, reference)
    )
    assert torch.equal(got, want)


def test_the_numbers_are_those_of_splitmix64():
    """These are the generator's well-known first outputs for a seed of 0."""
    numbers = _split_mix(torch.tensor([0]), torch.tensor([1, 2])).tolist()
    assert [x % 2**64 for x in numbers] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def standardised_pattern(rate):
    """One call's pattern, whose entries should have a mean of 0 and a variance of 1."""
    kept = kept_by(partial(dp_kernels.attention, dropout=rate), 4, 4, 256, 128)
    return (kept.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))


def deviation(values):
    """How many standard deviations the mean of uncorrelated, standardised values is from 0."""
    return abs(float(values.sum())) / math.sqrt(values.numel())


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_for_each_query_and_key(rate):
    x = standardised_pattern(rate)
    assert deviation(x) < LIMIT
    for axis in range(4):  # The sums along an axis must vary as those of independent draws do.
        squares = x.sum(dim=axis).square() / x.shape[axis]
        assert deviation((squares - 1) / squares.std()) < LIMIT


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_draws_are_independent_of_their_neighbours_and_of_the_last_call(rate):
    x = standardised_pattern(rate)
    assert deviation(x * standardised_pattern(rate)) < LIMIT
    for axis in range(4):
        for shift in {1, 3, x.shape[axis] // 4}:
            assert deviation(x * x.roll(shift, axis)) < LIMIT


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_two_queries_have_related_patterns(rate):
    """The four draws at a rectangle's corners share their tokens' numbers, which must not show."""
    x = standardised_pattern(rate)
    assert (
        deviation(x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2])
        < LIMIT
    )
    first, second = torch.triu_indices(256, 256, offset=1)
    squares = (x @ x.mT)[..., first, second].square() / 128
    # A query's own count of dropped keys shifts all of its pairs, so its diagonal is divided out.
    norms = x.square().mean(dim=-1)
    squares = squares / (norms[..., first] * norms[..., second])
    assert deviation((squares - 1) / squares.std()) < LIMIT


@pytest.mark.real_gpu
def test_it_follows_torchs_generator(backend):
    call = partial(dp_kernels.attention, *(t.to(backend) for t in operands(1, 1)), dropout=0.5)
    first = seeded(call)()
    second = call()
    assert torch.equal(seeded(call)(), first) and torch.equal(call(), second)
    assert not torch.equal(first, second) and not torch.equal(seeded(call, 4)(), first)


def test_no_dropout_leaves_the_generator_alone():
    inputs = operands()
    state = torch.get_rng_state()
    dp_kernels.attention(*inputs, dropout=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_rate_of_one_gives_zeros(backend):
    call = partial(dp_kernels.attention, dropout=1)
    assert not any(t.any() for t in with_gradients(call, operands(1, 1), torch.float32, backend))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: partial(checkpoint, f, use_reentrant=False),
        partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True),
        lambda f: lambda *inputs: on_threads(3, partial(f, *inputs)),
    ],
    ids=["checkpoint", "compile", "threads"],
)
def test_the_pattern_stays_the_same(wrap):
    def call(q, k, v, mask):
        return dp_kernels.attention(q, k, v, mask=mask, dropout=0.2)

    inputs = [*operands(1, 2, 200, 150), random_mask("additive", 200, 150)]
    got, want = (with_gradients(seeded(f), inputs, torch.float32) for f in (wrap(call), call))
    assert_close(got, want, rtol=0, atol=0)


def test_the_backward_keeps_a_seed_and_no_pattern():
    q, k, v = (t.requires_grad_() for t in operands())
    plain, dropped = (dp_kernels.attention(q, k, v, dropout=rate) for rate in (0, 0.1))
    sizes = [
        sum(t.nbytes for t in x.grad_fn.saved_tensors if t is not None) for x in (plain, dropped)
    ]
    assert sizes[1] == sizes[0] + 8


@pytest.mark.parametrize("rate", [-0.1, 1.5, math.nan, "0.1", None])
def test_a_wrong_rate_is_named(rate):
    with pytest.raises((TypeError, ValueError), match="attention: dropout must be"):
        dp_kernels.attention(*operands(), dropout=rate)
