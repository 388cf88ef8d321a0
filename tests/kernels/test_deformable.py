import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import DeformableAttention, deformable_attention, reference
from tests.kernels.helpers import assert_matches_reference, require_memory, with_gradients
from tests.kernels.isa import each_dtype, on_threads

NAN, INF = float("nan"), float("inf")
on_a_gpu = pytest.mark.parametrize(
    "target", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def problem(shapes=((5, 8), (3, 4)), batch=2, queries=5, heads=2, width=6, points=3):
    """A call for `assert_matches_reference`, and its differentiable inputs."""
    samples = batch, queries, heads, len(shapes), points
    value = torch.randn(batch, sum(h * w for h, w in shapes), heads, width)
    inputs = [value, 1.6 * torch.rand(*samples, 2) - 0.3, torch.randn(samples)]
    return (lambda ops, value, *rest: ops.deformable_attention(value, shapes, *rest)), inputs


def ours(call, inputs, device, dtype=torch.float32):
    return with_gradients(lambda *x: call(dp_kernels, *x), inputs, dtype, device)


CASES = {
    "two levels": {},
    "several chunks": {"batch": 1, "queries": 2, "heads": 3, "points": 77},
    "several thread blocks": {"queries": 70, "points": 1},
    "a query at each pixel": {"shapes": [(11, 7), (1, 3), (3, 4)], "queries": 92, "heads": 1},
    "rows that share buckets": {"shapes": [(40, 50)], "batch": 1, "queries": 64, "points": 8},
    "several channel blocks": {"batch": 1, "width": 71},
    "one of everything": {"shapes": [(1, 1)], "batch": 1, "heads": 1, "width": 1, "points": 1},
    **{f"no {name}": {name: 0} for name in ("batch", "queries", "heads", "width", "points")},
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, target, either_mode):
    call, inputs = problem(**CASES[case])
    if not case.startswith("no "):
        assert_matches_reference(call, inputs, target)
        return
    out, *grads = ours(call, inputs, target)
    assert out.shape == (*inputs[2].shape[:2], inputs[0].shape[2:].numel())
    assert_close([out, *grads], [torch.zeros_like(t).double() for t in (out, *inputs)])


@each_dtype
def test_each_dtype_takes_float32_locations(dtype, target, either_mode):
    call, (value, locations, weights) = problem(width=12)
    inputs = value.to(dtype), locations, weights.to(dtype)
    leaves = [t.to(target, copy=True).requires_grad_() for t in inputs]
    out = call(dp_kernels, *leaves)
    exact = [t.double().requires_grad_() for t in inputs]
    want, upstream = call(reference, *exact), torch.randn_like(out)
    got = out, *torch.autograd.grad(out, leaves, upstream)
    want = want, *torch.autograd.grad(want, exact, upstream.cpu().double())
    assert [t.dtype for t in got] == [dtype, dtype, torch.float32, dtype]
    for ours, theirs in zip(got, want, strict=True):  # only the results themselves are rounded
        slack = (1e-12 if ours.dtype == torch.float64 else 1e-6) * float(
            theirs.detach().abs().max()
        )
        assert_close(ours.cpu().double(), theirs, rtol=torch.finfo(ours.dtype).eps / 2, atol=slack)


@pytest.mark.parametrize("width", [3, 16, 23, 32, 64, 75])
@pytest.mark.parametrize("shapes", [[(5, 8), (3, 4)], [(20, 31)]], ids=["copied", "in place"])
def test_each_instruction_set(shapes, width, isa):
    for dtype in (torch.float32, torch.float64, torch.float16):
        assert_matches_reference(*problem(shapes, width=width, heads=3, points=25), dtype=dtype)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5),
    sizes=st.tuples(*[st.integers(1, n) for n in (3, 40, 9, 40, 12)]),
    threads=st.sampled_from([1, 3]),
)
def test_any_sizes(shapes, sizes, threads):
    case = problem(shapes, *sizes)
    on_threads(threads, lambda: assert_matches_reference(*case, dtype=torch.float64))


def test_a_location_is_x_then_y_with_the_maps_edges_at_0_and_1(target):
    value = torch.arange(1.0, 13, device=target).view(1, 12, 1, 1)  # a 1 x 4 map, and a 2 x 4 map
    places = [(2.5 / 4, 1.5 / 2), (1 / 4, 0.5 / 2), (0, 0), (1, 1.5 / 2)]
    locations = value.new_tensor(places).view(1, 4, 1, 1, 1, 2).expand(1, 4, 1, 2, 1, 2)
    weights = value.new_tensor([0, 2]).view(1, 1, 1, 2, 1).expand(1, 4, 1, 2, 1)
    got = deformable_attention(value, [(1, 4), (2, 4)], locations, weights)
    assert got.flatten().tolist() == [2 * 11, 5 + 6, 2 * 5 / 4, 2 * 12 / 2]


def test_locations_on_pixels_and_on_their_edges(target):
    call, inputs = problem([(4, 8)], 1, 13 * 21, 1, points=1)
    steps = torch.cartesian_prod(torch.arange(-2, 19) / 16, torch.arange(-2, 11) / 8)
    inputs[1] = steps.view(inputs[1].shape)
    assert_matches_reference(call, inputs, target)


def test_a_large_map_is_sampled_as_accurately_as_a_small_one(target):
    call, inputs = problem([(3, 50_001)], 1, 50, 1, 2)
    assert_matches_reference(call, inputs, target)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("far", [NAN, INF, -INF, 3e38, -3e38, 2.0**31, -1.5])
def test_a_location_that_is_far_off_or_not_finite_samples_nothing(far, axis, target):
    call, inputs = problem(batch=1)
    inputs[1][:, :, :, 0, :, axis], inputs[0][:, :40] = far, NAN  # all of the first level
    got = ours(call, inputs, target)
    assert (
        not got[1][:, :40].any() and not got[2][:, :, :, 0].any() and not got[3][:, :, :, 0].any()
    )
    second = [inputs[0][:, 40:], inputs[1][:, :, :, 1:], inputs[2][:, :, :, 1:]]
    assert_close(got[0].float(), reference.deformable_attention(second[0], [(3, 4)], *second[1:]))
    inputs[0][:, :40] = 1
    assert_matches_reference(call, inputs, target)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_shapes_as_a_tensor_on_either_device(dtype, target):
    _, inputs = problem()
    for place in {"cpu", target}:
        shapes = torch.tensor([[5, 3], [8, 4]], dtype=dtype, device=place).T

        def call(ops, value, *rest, shapes=shapes):
            return ops.deformable_attention(value, shapes, *rest)

        assert_matches_reference(call, inputs, target)


WRONG_SHAPES = [(5, 8), (3, 5)], [(5, 8), (3, 3)], [(-5, -8), (3, 4)], [(2**32, 2**32), (4, 13)]


@pytest.mark.parametrize("shapes", WRONG_SHAPES)
def test_wrong_shapes_are_refused_on_the_cpu(shapes):
    _, (value, *rest) = problem()
    for form in (list, torch.tensor):
        with pytest.raises((ValueError, RuntimeError), match=r"deformable_attention: .*shapes"):
            deformable_attention(value, form(shapes), *rest)


@on_a_gpu
@pytest.mark.parametrize("shapes", WRONG_SHAPES)
@pytest.mark.real_gpu
def test_wrong_shapes_in_a_gpus_memory_give_nan(shapes, target):
    value, *rest = (t.to(target) for t in problem()[1])
    assert deformable_attention(value, torch.tensor(shapes, device=target), *rest).isnan().all()


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    case = problem(queries=500, heads=5, points=8)
    results = [on_threads(count, lambda: ours(*case, "cpu")) for count in (1, 2, 3, 7)]
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


@on_a_gpu
@pytest.mark.real_gpu
def test_only_deterministic_mode_repeats_exactly_on_a_gpu(target, either_mode):
    case = problem([(2, 2)], 1, 60, 1)
    first, *others = (ours(*case, target)[1] for _ in range(4))
    repeats = all(torch.equal(first, other) for other in others)
    assert repeats == torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
def test_a_value_of_more_than_two_to_the_31_numbers(target):
    require_memory(target, 20)
    call, (small, locations, weights) = problem([(1, 1), (4, 4)], 1, 3, 2, 64)
    locations[:, :, :, 0] = -1  # so that the large level's memory is never read
    want = ours(call, [small, locations, weights], target)
    value = torch.empty(1, 2**24 + 16, 2, 64, device=target)
    value[:, -16:] = small[:, 1:]
    got = deformable_attention(
        value.requires_grad_(), [(4096, 4096), (4, 4)], locations.to(target), weights.to(target)
    )
    upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    (grad,) = torch.autograd.grad(got, value, upstream.to(got))
    assert_close(
        [got, grad[:, -16:]],
        [want[0], want[1][:, 1:]],
        check_dtype=False,
        check_device=False,
        rtol=1e-5,
        atol=1e-5,
    )


def plain_layer(layer, query, around, value, shapes, mask):
    """The paper's equation 3, a level and a point at a time."""
    heads, levels, points = layer.samples
    offsets = layer.sampling_offsets(query).view(2, -1, heads, levels, points, 2)
    locations = torch.empty_like(offsets)
    for level, (height, width) in enumerate(shapes):
        box = around[:, :, None, None, level]
        unit = (
            box[..., 2:] / 2 / points if box.shape[-1] == 4 else 1 / box.new_tensor([width, height])
        )
        locations[:, :, :, level] = box[..., :2] + offsets[:, :, :, level] * unit
    weights = layer.attention_weights(query).view(2, -1, heads, levels * points).softmax(dim=-1)
    value = (layer.value_proj(value) * ~mask[..., None]).unflatten(-1, (heads, -1))
    samples = locations, weights.view(offsets.shape[:-1])
    return layer.output_proj(reference.deformable_attention(value, shapes, *samples))


@pytest.mark.parametrize("coordinates", [2, 4])
def test_the_layer(coordinates):
    layer, shapes = DeformableAttention(24, 4, 2, 3), [(5, 8), (3, 4)]
    first_steps = layer.sampling_offsets.bias.view(4, 2, 3, 2)[:, 1, 1].detach()
    assert_close(first_steps, torch.tensor([[2.0, 0], [0, 2], [-2, 0], [0, -2]]))
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.2)
    tensors = torch.randn(2, 7, 24), torch.rand(2, 7, 2, coordinates), torch.randn(2, 52, 24)
    given = *tensors, shapes, torch.rand(2, 52) < 0.3
    want, compiled = (
        plain_layer(layer, *given),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    )
    assert_close([layer(*given), compiled(*given)], [want] * 2)
    with pytest.raises(ValueError, match="shapes must list 2 levels, got 1"):
        layer(*tensors, shapes[:1])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(*given), want.bfloat16(), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("coordinates", [2, 4])
@pytest.mark.parametrize("shape", [(2, 7, 1), (1, 7, 3), (1, 7, 1)])
def test_the_layer_takes_a_reference_that_levels_or_samples_share(shape, coordinates):
    layer, around = DeformableAttention(8, 2, 3, 2), torch.rand(*shape, coordinates)
    query, rest = torch.randn(2, 7, 8), (torch.randn(2, 84, 8), [(8, 8), (4, 4), (2, 2)])
    assert torch.equal(layer(query, around, *rest), layer(query, around.expand(2, 7, 3, -1), *rest))
    with pytest.raises(ValueError, match=r"reference must have shape \[B=2, Q=7, 3,"):
        layer(query, torch.rand(2, 7, 2, coordinates), *rest)
