"""deformable_attention in float32, the only dtype in which mmcv keeps its locations exact.

The eager rival is the grid_sample form. The compiled one gathers each sample's four rows of
channels, which torch.compile makes faster than it does that form. A GPU adds mmcv and deformops.
"""

from itertools import product

import pytest
import torch

import dp_kernels
from benchmarks import mmcv_ops, rival_wheels
from benchmarks.measure import as_call, deterministically
from benchmarks.workloads import DEVICE, ON_GPU, both_directions, compiled, sized
from dp_kernels.reference.deformable import weighted_samples

PYRAMID = [(48, 160), (24, 80), (12, 40), (6, 20)]
WORKLOADS = {  # batch, levels, queries (None for one at each pixel), heads, width, points
    "MonoDETR encoder": (8 if ON_GPU else 1, PYRAMID, None, 8, 32, 4),
    "MonoDETR decoder": (8 if ON_GPU else 1, PYRAMID, 550, 8, 32, 4),
    "BEVFormer temporal": (2, [(200, 200)], None, 8, 32, 4),
    "odd": (3, [(57, 101), (29, 51), (15, 26)], 2901, 5, 23, 7),
    "odd, scattered": (3, [(57, 101), (29, 51), (15, 26)], 2901, 5, 23, 7),
    "scattered, heads of 40": (2, [(92, 160), (46, 80), (23, 40)], 9000, 6, 40, 4),
}


def pixel_centers(height, width):
    y, x = ((torch.arange(n) + 0.5) / n for n in (height, width))
    return torch.cartesian_prod(y, x).flip(1)


def problem(name, times=1):
    """The levels and tensors. Unless scattered, a sample is about two pixels from its query."""
    batch, shapes, queries, heads, width, points = WORKLOADS[name]
    shapes = sized(shapes, [(h // 6, w // 10) for h, w in shapes])
    pixels = torch.cat([pixel_centers(*shape) for shape in shapes])
    places = pixels if queries is None else torch.rand(sized(queries, 9), 2)
    samples = batch, times * len(places), heads, len(shapes), points
    offsets = 2 * torch.randn(*samples, 2) / torch.tensor(shapes).flip(1)[:, None]
    locations = places.repeat(times, 1)[:, None, None, None] + offsets
    if "scattered" in name:
        locations = torch.rand_like(locations)
    weights = torch.randn(samples).flatten(3).softmax(dim=3).view(samples)
    value = torch.randn(batch, len(pixels), heads, width)
    return shapes, [t.to(DEVICE) for t in (value, locations, weights)]


def gathered(value, shapes, locations, weights):
    batch, pixels, heads, _ = value.shape
    b, head = (torch.arange(n, device=value.device) for n in (batch, heads))
    first_rows, rows = (b[:, None] * pixels * heads + head)[:, None, :, None], value.flatten(0, 2)
    total, start = 0, 0
    for level, (height, width) in enumerate(shapes):
        x, y = (locations[:, :, :, level, :, i] * n - 0.5 for i, n in enumerate((width, height)))
        terms, left, top = 0, x.detach().floor(), y.detach().floor()
        for i, j in product((0, 1), repeat=2):
            u, v = left + i, top + j
            exists = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            scale = (x - left if i else u + 1 - x) * (y - top if j else v + 1 - y) * exists
            pixel = torch.where(exists, v * width + u, 0).long() + start
            terms = terms + scale[..., None] * rows[first_rows + pixel * heads]
        total = total + (terms * weights[:, :, :, level, :, None]).sum(dim=3)
        start += height * width
    return total.flatten(2)


def gpu_rivals(shapes):
    table = torch.tensor(shapes, device=DEVICE)
    starts = torch.tensor([sum(h * w for h, w in shapes[:i]) for i in range(len(shapes))]).to(table)
    mmcv = mmcv_ops.load()
    deformops = rival_wheels.deformops()
    registry = deformops and deformops.registry
    return {
        "mmcv": mmcv
        and (lambda value, *rest: mmcv.deformable_attention(value, table, starts, *rest)),
        "deformops": registry
        and (
            lambda value, *rest: registry.msda(
                value, table, starts, *rest, method=registry.MSDAMethod.LINEAR
            )
        ),
    }


def bound(op, shapes):
    return lambda value, *samples: op(value, shapes, *samples)


@pytest.mark.headline_where(name="MonoDETR encoder", backward=False)
@both_directions
@pytest.mark.parametrize("name", WORKLOADS)
def test_deformable_attention(name, backward, race):
    shapes, inputs = problem(name)
    rivals = {
        "eager": bound(weighted_samples, shapes),
        "compiled": compiled(bound(gathered, shapes)),
    }
    race(
        f"deformable_attention {name}",
        bound(dp_kernels.deformable_attention, shapes),
        rivals | (gpu_rivals(shapes) if ON_GPU else {}),
        inputs,
        backward=backward,
        # A location's gradient jumps at each pixel, and the rivals round a few to its other side.
        tolerance=1e-2 if backward else 1e-4,
    )


def test_what_more_queries_and_determinism_cost(race):
    shapes, inputs = problem("MonoDETR encoder")
    ours = bound(dp_kernels.deformable_attention, shapes)
    more = as_call(ours, problem("MonoDETR encoder", times=10)[1], True)
    race(
        "deformable_attention MonoDETR encoder, again",
        ours,
        {},
        inputs,
        backward=True,
        besides={"ten times the queries": more}
        | ({"deterministic": deterministically(as_call(ours, inputs, True))} if ON_GPU else {}),
    )
