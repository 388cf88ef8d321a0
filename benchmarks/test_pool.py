"""bev_pool in float32, which its users' models keep it in. Every contender is given the cells.

One rival stores the outer product and calls index_add, as Lift-Splat-Shoot and BEVFusion store it.
The other sorts the points by cell and calls embedding_bag, which is BEVPoolV2's algorithm.
"""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import dp_kernels
from benchmarks.candidates import each_kernel
from benchmarks.measure import as_call, deterministically
from benchmarks.workloads import DEVICE, ON_GPU, both_directions, sized, surround_cameras
from dp_kernels import VoxelGrid, reference

WORKLOADS = {  # channels, stride, the step in depth, and the grid
    "BEVDet": (64, 16, 1, VoxelGrid((-51.2, -51.2, -5), (51.2, 51.2, 3), (128, 128, 1))),
    "BEVFusion": (80, 8, 0.5, VoxelGrid((-54, -54, -10), (54, 54, 10), (360, 360, 1))),
    "odd, 7 levels": (45, 11, 0.7, VoxelGrid((-40, -40, -1), (40, 40, 5.4), (151, 149, 7))),
}


class Problem:
    def __init__(self, name, degrees=0.0, finer=1):
        channels, stride, step, self.grid = WORKLOADS[name]
        stride = sized(stride, 64)
        rig, projection = surround_cameras(stride, degrees)
        depths = torch.arange(1, 60, step / finer, device=DEVICE)
        self.space = projection, depths, (256 // stride, 704 // stride), self.grid
        self.title, self.cells = f"{name}, {rig}", dp_kernels.frustum_cells(*self.space)
        features = torch.randn(len(projection), 6, channels, *self.space[2], device=DEVICE)
        self.images = features, torch.randn(self.cells.shape, device=DEVICE).softmax(dim=2)

    def bound(self, op):
        return partial(op, cells=self.cells, grid=self.grid)


def points_inside(cells, grid):
    """The flat index of each point in the grid, and its voxel's, counting through the batch."""
    points = (cells.flatten() >= 0).nonzero()[:, 0]
    first = math.prod(grid.shape) * torch.arange(len(cells), device=cells.device, dtype=cells.dtype)
    return points, (cells.flatten(1) + first[:, None]).flatten()[points]


def as_voxels(rows, grid):
    return rows.unflatten(0, (-1, *grid.shape[::-1])).movedim(-1, 1)


def with_index_add(features, depth, cells, grid):
    points, voxels = points_inside(cells, grid)
    products = depth[..., None] * features.movedim(2, -1).contiguous()[:, :, None]
    sums = products.new_zeros(len(cells) * math.prod(grid.shape), features.shape[2])
    return as_voxels(
        sums.index_add_(0, voxels, products.flatten(0, 4).index_select(0, points)), grid
    )


def with_embedding_bag(features, depth, cells, grid):
    points, voxels = points_inside(cells, grid)
    voxels, order = voxels.sort()
    points, plane = points[order], math.prod(cells.shape[3:])
    pixels = points // (plane * cells.shape[2]) * plane + points % plane
    every = torch.arange(len(cells) * math.prod(grid.shape), device=cells.device, dtype=cells.dtype)
    table, weights = features.movedim(2, -1).flatten(0, 3).contiguous(), depth.flatten()[points]
    starts = torch.searchsorted(voxels, every)
    sums = F.embedding_bag(pixels, table, starts, mode="sum", per_sample_weights=weights)
    return as_voxels(sums, grid)


@pytest.mark.headline_where(name="BEVFusion", degrees=5.4, backward=False, kernels="chosen")
@each_kernel
@both_directions
@pytest.mark.parametrize("degrees", [0, 5.4])
@pytest.mark.parametrize("name", WORKLOADS)
def test_bev_pool(name, degrees, backward, kernel_suffix, race):
    problem = Problem(name, degrees)
    rivals = {"sort + embedding_bag": with_embedding_bag, "index_add": with_index_add}
    race(
        f"bev_pool {problem.title}{kernel_suffix}",
        problem.bound(dp_kernels.bev_pool),
        {name: problem.bound(rival) for name, rival in rivals.items()},
        problem.images,
        backward=backward,
    )


def test_what_more_points_and_determinism_cost(race):
    ours, finer = Problem("BEVFusion"), Problem("BEVFusion", finer=10)
    call, finer_call = (
        as_call(x.bound(dp_kernels.bev_pool), x.images, True) for x in (ours, finer)
    )
    race(
        f"bev_pool {ours.title}, again",
        ours.bound(dp_kernels.bev_pool),
        {},
        ours.images,
        backward=True,
        besides={"ten times the points": finer_call}
        | ({"deterministic": deterministically(call)} if ON_GPU else {}),
    )


@pytest.mark.real_gpu  # the null GPU has no cuSOLVER, with which the rival inverts a matrix
def test_frustum_cells(race):
    problem = Problem("BEVFusion", 5.4)
    race(
        f"frustum_cells {problem.title}",
        lambda: dp_kernels.frustum_cells(*problem.space),
        {"eager": lambda: reference.frustum_cells(*problem.space)},
    )
