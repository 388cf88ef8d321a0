import math
from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import deformable_aggregation, reference
from dp_kernels.aggregation import deformable_aggregation_gradients
from tests.kernels.helpers import assert_matches_reference, with_gradients
from tests.kernels.isa import each_dtype, on_threads

NAN, INF = float("nan"), float("inf")
SHAPES = (5, 8), (3, 4)
on_a_gpu = pytest.mark.parametrize(
    "target", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def problem(shapes=SHAPES, batch=2, anchors=5, points=3, cameras=2, groups=2, width=6):
    """A call for `assert_matches_reference`, and its differentiable inputs."""
    views = batch, anchors, points, cameras
    features = torch.randn(batch, cameras, sum(h * w for h, w in shapes), groups * width)
    inputs = [features, 1.4 * torch.rand(*views, 2) - 0.2, torch.randn(*views, len(shapes), groups)]
    return (lambda ops, maps, *rest: ops.deformable_aggregation(maps, shapes, *rest)), inputs


def ours(call, inputs, device="cpu"):
    return with_gradients(partial(call, dp_kernels), inputs, torch.float32, device)


def by_definition(features, locations, weights):
    """The sum written out, with one term for each corner of each sample."""
    batch, anchors, points, cameras, _, groups = weights.shape
    result = features.new_zeros(batch, anchors, features.shape[3])
    levels = features.split([h * w for h, w in SHAPES], dim=2)
    for b, anchor, point, camera in product(*map(range, (batch, anchors, points, cameras))):
        x, y = locations[b, anchor, point, camera]
        if not (0 < x < 1 and 0 < y < 1):
            continue
        for level, (height, width) in enumerate(SHAPES):
            scales = weights[b, anchor, point, camera, level]
            scales = scales.repeat_interleave(features.shape[3] // groups)
            column, row = x * width - 0.5, y * height - 0.5
            for i, j in product((0, 1), repeat=2):
                u, v = math.floor(column.item()) + i, math.floor(row.item()) + j
                if 0 <= u < width and 0 <= v < height:
                    share = (1 - abs(column - u)) * (1 - abs(row - v))
                    result[b, anchor] += share * scales * levels[level][b, camera, v * width + u]
    return result


def test_the_op_and_its_reference_follow_the_definition():
    call, inputs = problem()
    want = with_gradients(by_definition, inputs, torch.float64)
    for ops in (dp_kernels, reference):
        assert_close(with_gradients(partial(call, ops), inputs, torch.float64), want)


CASES = {
    "two levels": {},
    "several thread blocks": {"anchors": 37, "points": 1},
    "several channel blocks": {"batch": 1, "width": 71},
    "many groups": {"batch": 1, "groups": 11, "width": 4},
    "one of everything": dict.fromkeys(("batch", "points", "cameras", "groups", "width"), 1),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, target, either_mode):
    assert_matches_reference(*problem(**CASES[case]), target)


@pytest.mark.parametrize("axis", ["batch", "anchors", "points", "cameras", "width"])
def test_empty_inputs(axis, target):
    call, inputs = problem(**{axis: 0})
    out, *grads = ours(call, inputs, target)
    assert out.shape == (*inputs[2].shape[:2], inputs[0].shape[3])
    assert_close([out, *grads], [torch.zeros_like(t).double() for t in (out, *inputs)])


@each_dtype
def test_each_dtype(dtype, target):
    assert_matches_reference(*problem(width=12), target, dtype)


@pytest.mark.parametrize("width", [3, 32, 75])
def test_each_instruction_set(width, isa):
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        assert_matches_reference(*problem(width=width, groups=3), dtype=dtype)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5),
    sizes=st.tuples(*[st.integers(1, n) for n in (3, 30, 5, 4, 5, 40)]),
    threads=st.sampled_from([1, 3]),
)
def test_any_sizes(shapes, sizes, threads):
    case = problem(shapes, *sizes)
    on_threads(threads, lambda: assert_matches_reference(*case, dtype=torch.float64))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_camera_counts_only_strictly_inside_its_image(axis, target):
    call, inputs = problem(anchors=8)
    unseen = torch.tensor([0, 1, -1e-6, 1.01, NAN, INF, -INF, 3e38])
    inputs[1][:, :, :, 0, axis] = unseen[:, None]
    inputs[0][:, 0] = NAN
    inputs[2][:, :, :, 0] = NAN
    out, grad_features, grad_locations, grad_weights = ours(call, inputs, target)
    second = inputs[0][:, 1:], inputs[1][:, :, :, 1:], inputs[2][:, :, :, 1:]
    assert_close(out.float(), call(reference, *second))
    assert not grad_features[:, 0].any()
    assert not grad_locations[:, :, :, 0].any() and not grad_weights[:, :, :, 0].any()
    assert_matches_reference(call, inputs, target)


def test_shapes_as_a_tensor_on_either_device(target):
    for place in {"cpu", target}:
        shapes = torch.tensor(SHAPES, dtype=torch.int32, device=place)

        def call(ops, features, *rest, shapes=shapes):
            return ops.deformable_aggregation(features, shapes, *rest)

        assert_matches_reference(call, problem()[1], target)


def test_wrong_shapes_and_groups_are_named():
    _, (features, locations, weights) = problem()
    for form in (list, torch.tensor):
        with pytest.raises((ValueError, RuntimeError), match=r"aggregation: shapes .*S=52"):
            deformable_aggregation(features, form([(5, 8), (3, 5)]), locations, weights)
    with pytest.raises(ValueError, match="G=2 groups of weights must divide the 11 channels"):
        deformable_aggregation(features[..., 1:], SHAPES, locations, weights)
    with pytest.raises(ValueError, match=r"locations must have shape \[B=2, A, P, N=2, 2\]"):
        deformable_aggregation(features, SHAPES, locations[:, :, :, :1], weights)


def test_the_backward_kernel_alone():
    call, inputs = problem()
    leaves = [t.requires_grad_() for t in inputs]
    upstream = torch.randn(12, 5, 2).permute(2, 1, 0)
    want = torch.autograd.grad(call(reference, *leaves), leaves, upstream)
    with torch.no_grad():
        got = deformable_aggregation_gradients(upstream, inputs[0], SHAPES, *inputs[1:])
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    case = problem(anchors=500, cameras=3, width=64)
    results = [on_threads(count, lambda: ours(*case)) for count in (1, 2, 3, 7)]
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


@on_a_gpu
@pytest.mark.real_gpu
def test_only_deterministic_mode_repeats_exactly_on_a_gpu(target, either_mode):
    case = problem([(2, 2)], 1, 60, cameras=1)
    first, *others = (ours(*case, target)[1] for _ in range(4))
    repeats = all(torch.equal(first, other) for other in others)
    assert repeats == torch.are_deterministic_algorithms_enabled()
