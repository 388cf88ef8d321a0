"""deformable_aggregation in float32, beside its grid_sample form, eager and compiled."""

import pytest
import torch

import dp_kernels
from benchmarks.measure import as_call, deterministically
from benchmarks.workloads import DEVICE, ON_GPU, both_directions, compiled, sized

PYRAMID = [(64, 176), (32, 88), (16, 44), (8, 22)]
WORKLOADS = {  # batch, levels, anchors, points, cameras, groups, width, and who sees an anchor
    "Sparse4D": (1, PYRAMID, 900, 13, 6, 8, 32, "one or two"),
    "Sparse4D, all points in view": (1, PYRAMID, 900, 13, 6, 8, 32, "all"),
    "odd": (2, [(57, 101), (29, 51), (15, 26)], 701, 7, 5, 5, 23, "one or two"),
}


def problem(name, times=1):
    """The levels and the tensors. An anchor's points lie within a tenth of the image.

    The cameras form a ring, in which each shares a tenth of its image with each neighbour.
    """
    batch, shapes, anchors, points, cameras, groups, width, seen_by = WORKLOADS[name]
    shapes = sized(shapes, [(h // 6, w // 10) for h, w in shapes])
    anchors = times * sized(anchors, 20)
    spread = 0.1 * torch.rand(batch, anchors, points, cameras, 2)
    locations = 0.9 * torch.rand(batch, anchors, 1, cameras, 2) + spread
    if seen_by != "all":
        bearings = cameras * torch.rand(batch, anchors, 1, 1) + spread[:, :, :, :1, 0]
        locations[..., 0] = 0.9 * ((bearings - torch.arange(cameras)) % cameras)
    weights = torch.randn(batch, anchors, points * cameras * len(shapes), groups).softmax(dim=2)
    weights = weights.unflatten(2, (points, cameras, len(shapes)))
    features = torch.randn(batch, cameras, sum(h * w for h, w in shapes), groups * width)
    return shapes, [t.to(DEVICE) for t in (features, locations, weights)]


def bound(ops, shapes):
    return lambda features, *samples: ops.deformable_aggregation(features, shapes, *samples)


@both_directions
@pytest.mark.parametrize("name", WORKLOADS)
def test_deformable_aggregation(name, backward, race):
    shapes, inputs = problem(name)
    plain = bound(dp_kernels.reference, shapes)
    race(
        f"deformable_aggregation {name}",
        bound(dp_kernels, shapes),
        {"eager": plain, "compiled": compiled(plain)},
        inputs,
        backward=backward,
        # A location's gradient jumps at each pixel, and the rivals round a few to its other side.
        tolerance=1e-2 if backward else 1e-4,
    )


def test_what_more_anchors_and_determinism_cost(race):
    shapes, inputs = problem("odd")
    ours = bound(dp_kernels, shapes)
    besides = {"ten times the anchors": as_call(ours, problem("odd", times=10)[1], True)}
    if ON_GPU:
        besides["deterministic"] = deterministically(as_call(ours, inputs, True))
    race("deformable_aggregation odd, again", ours, {}, inputs, backward=True, besides=besides)
