"""The rival is what CaDDN runs: an outer product, a 5D grid_sample and a 1 x 1 convolution."""

import pytest
import torch

import dp_kernels
from benchmarks.workloads import (
    DEVICE,
    DTYPE,
    ON_GPU,
    TOLERANCE,
    both_directions,
    clevr_scenes,
    projections,
)
from diffpillars import Camera
from dp_kernels import DepthBins, VoxelGrid, reference

CHANNELS = 64


def clevr():
    grid = VoxelGrid((-4, -4, 0), (4, 4, 1.6), (64, 64, 8))
    return (64, 64), projections(clevr_scenes(16, 64)), grid, DepthBins(5, 18, 64)


def kitti():
    camera = Camera.look_at((0.27, 0, -0.08), (9, 0, -0.08), focal=721.5, width=1242, height=375)
    projection = camera.resized(311, 94).projection().float().to(DEVICE)
    grid = VoxelGrid((2, -30.08, -3), (46.8, 30.08, 1), (280, 376, 25))
    return (94, 311), projection.repeat(2 if ON_GPU else 1, 1, 1), grid, DepthBins(2, 46.8, 80)


@both_directions
@pytest.mark.parametrize("workload", [clevr, kitti])
@pytest.mark.parametrize("op", ["frustum_to_voxel", "bev_collapse", "frustum_to_bev"])
def test_lift(op, workload, backward, race):
    size, projection, grid, bins = workload()
    features = torch.randn(len(projection), *size, CHANNELS, device=DEVICE).to(DTYPE).movedim(3, 1)
    logits = torch.randn(len(projection), *size, bins.count, device=DEVICE)
    depth = logits.softmax(dim=3).to(DTYPE).movedim(3, 1)
    weight = torch.randn(CHANNELS, CHANNELS * grid.shape[2], device=DEVICE).to(DTYPE)

    def contender(ops):
        if op == "bev_collapse":
            return ops.bev_collapse
        return lambda f, d, *w: getattr(ops, op)(f, d, projection, grid, bins, *w)

    inputs = [features, depth]
    if op == "bev_collapse":
        inputs = [dp_kernels.frustum_to_voxel(*inputs, projection, grid, bins)]
    if op != "frustum_to_voxel":
        inputs.append(weight)
    title, rivals = f"{op} {workload.__name__}", {"eager": contender(reference)}
    race(title, contender(dp_kernels), rivals, inputs, backward=backward, tolerance=TOLERANCE)
