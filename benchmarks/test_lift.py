"""The eager rival is what CaDDN runs: an outer product, a 5D grid_sample and a 1 x 1 convolution.

The compiled rival is our factored formula, in plain PyTorch under torch.compile.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

import dp_kernels
from benchmarks import factored
from benchmarks.candidates import each_kernel
from benchmarks.measure import as_call, deterministically
from benchmarks.workloads import (
    DEVICE,
    DTYPE,
    ON_GPU,
    TOLERANCE,
    both_directions,
    clevr_scenes,
    compiled,
    projections,
    sized,
)
from diffpillars import Camera
from dp_kernels import DepthBins, VoxelGrid, reference
from dp_kernels.reference.lift import frustum_coordinates


def clevr():
    count, side = sized((16, 64), (2, 16))
    grid = VoxelGrid((-4, -4, 0), (4, 4, 1.6), sized((64, 64, 8), (8, 8, 2)))
    return (side, side), projections(clevr_scenes(count, side)), grid, DepthBins(5, 18, 64)


def kitti():
    camera = Camera.look_at((0.27, 0, -0.08), (9, 0, -0.08), focal=721.5, width=1242, height=375)
    size = sized((94, 311), (12, 40))
    projection = camera.resized(*size[::-1]).projection().float().to(DEVICE)
    grid = VoxelGrid((2, -30.08, -3), (46.8, 30.08, 1), sized((280, 376, 25), (14, 18, 3)))
    return size, projection.repeat(2 if ON_GPU else 1, 1, 1), grid, DepthBins(2, 46.8, 80)


class Problem:
    def __init__(self, workload, variant="channels-last", finer=(1, 1, 1)):
        size, self.projection, grid, self.bins = workload()
        channels, outputs, shape = 64, 64, [n * k for n, k in zip(grid.shape, finer, strict=True)]
        if variant == "odd":
            channels, outputs, shape = 61, 67, [n | 1 for n in shape]
            size, self.bins = [n | 1 for n in size], replace(self.bins, count=self.bins.count | 1)
        self.grid, self.title = replace(grid, shape=tuple(shape)), f"{workload.__name__} {variant}"
        layout = torch.channels_last if variant == "channels-last" else torch.contiguous_format
        features = torch.randn(len(self.projection), channels, *size)
        depth = torch.randn(len(self.projection), self.bins.count, *size).softmax(dim=1)
        self.images = [
            t.to(DEVICE, DTYPE).contiguous(memory_format=layout) for t in (features, depth)
        ]
        self.weight = torch.randn(outputs, channels * shape[2]).to(DEVICE, DTYPE)

    def products(self, backward, seen=True):
        """Of the voxels that the camera sees, or of all."""
        u, v, i = frustum_coordinates(self.projection, self.grid, self.bins).unbind(-1)
        height, width = self.images[0].shape[2:]
        inside = (u > -1) & (u < width) & (v > -1) & (v < height) & (i > -1) & (i < self.bins.count)
        voxels = int(inside.sum()) if seen else inside.numel()
        return DTYPE, (6 if backward else 2) * voxels * self.weight.numel() // self.grid.shape[2]

    def bound(self, op):
        """The op as a function of its differentiable arguments."""
        return lambda f, d, *weight: op(f, d, self.projection, self.grid, self.bins, *weight)


def bev_rivals(backward):
    rivals = {
        "eager": reference.frustum_to_bev,
        "compiled": compiled(factored.frustum_to_bev, **factored.COMPILER_OPTIONS),
    }
    if ON_GPU and backward:
        spreading = partial(factored.frustum_to_bev, spreads=True)
        rivals["compiled, spread"] = compiled(spreading, **factored.COMPILER_OPTIONS)
    return rivals


@pytest.mark.headline_where(workload=clevr, kernels="chosen")
@each_kernel
@both_directions
@pytest.mark.parametrize("workload", [clevr, kitti])
def test_frustum_to_bev(workload, backward, kernel_suffix, race):
    problem = Problem(workload)
    race(
        f"frustum_to_bev {problem.title}{kernel_suffix}",
        problem.bound(dp_kernels.frustum_to_bev),
        {name: problem.bound(rival) for name, rival in bev_rivals(backward).items()},
        [*problem.images, problem.weight],
        backward=backward,
        products=problem.products(backward),
        tolerance=TOLERANCE,
    )


@pytest.mark.parametrize("variant", ["contiguous", "odd"])
@pytest.mark.parametrize("workload", [clevr, kitti])
def test_awkward_inputs(workload, variant, race):
    problem = Problem(workload, variant)
    race(
        f"frustum_to_bev {problem.title}",
        problem.bound(dp_kernels.frustum_to_bev),
        {"eager": problem.bound(reference.frustum_to_bev)},
        [*problem.images, problem.weight],
        backward=True,
        products=problem.products(True),
        tolerance=TOLERANCE,
    )


@pytest.mark.parametrize("workload", [clevr, kitti])
def test_what_more_voxels_and_determinism_cost(workload, race):
    ours, finer = Problem(workload), Problem(workload, finer=(2, 1, 5))
    call, finer_call = (
        as_call(x.bound(dp_kernels.frustum_to_bev), [*x.images, x.weight], True)
        for x in (ours, finer)
    )

    race(
        f"frustum_to_bev {workload.__name__} again",
        ours.bound(dp_kernels.frustum_to_bev),
        {},
        [*ours.images, ours.weight],
        backward=True,
        products=ours.products(True),
        besides={"ten times the voxels": finer_call}
        | ({"deterministic": deterministically(call)} if ON_GPU else {}),
    )


@both_directions
@pytest.mark.parametrize("workload", [clevr, kitti])
@pytest.mark.parametrize("op", ["frustum_to_voxel", "bev_collapse"])
def test_stages(op, workload, backward, race):
    problem = Problem(workload)
    ours, eager = (problem.bound(ops.frustum_to_voxel) for ops in (dp_kernels, reference))
    inputs = problem.images
    if op == "bev_collapse":
        ours, eager, inputs = (
            dp_kernels.bev_collapse,
            reference.bev_collapse,
            [ours(*inputs), problem.weight],
        )
    race(
        f"{op} {problem.title}",
        ours,
        {"eager": eager},
        inputs,
        backward=backward,
        tolerance=TOLERANCE,
        products=problem.products(backward, seen=False) if op == "bev_collapse" else None,
    )
