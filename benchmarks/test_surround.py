"""The lift of six cameras, on Simple-BEV's workload.

Without depth, the eager rival is Simple-BEV's method: grid_sample each camera into a volume of its
own, and take the mean of those that see each voxel. The other rival is our own lift of one camera,
with the cameras folded into the batch and its volumes averaged in the same way.

With depth and a weight, the rivals are those of one camera's `frustum_to_bev`.
"""

import pytest
import torch
from torch.nn import functional as F

import dp_kernels
from benchmarks.candidates import each_kernel
from benchmarks.test_lift import bev_rivals
from benchmarks.workloads import (
    DEVICE,
    DTYPE,
    TOLERANCE,
    both_directions,
    sized,
    surround_cameras,
)
from dp_kernels import DepthBins, VoxelGrid
from dp_kernels.reference.lift import project_centers

GRID = VoxelGrid((-50, -50, -5), (50, 50, 5), sized((200, 200, 8), (10, 10, 2)))


def images(degrees, channels=128):
    stride = sized(8, 64)
    rig, projection = surround_cameras(stride, degrees)
    projection = projection[:2]  # a rival's volumes take 1 GB a sample, several times over
    features = torch.randn(len(projection), 6, channels, 256 // stride, 704 // stride)
    return rig, features.to(DEVICE, DTYPE), projection


def pixels_and_mask(features, projection):
    (u, v, w), (height, width) = project_centers(projection, GRID), features.shape[3:]
    return u, v, (w > 0) & (u > -1) & (u < width) & (v > -1) & (v < height)


def mean_of(volumes, sees):
    """Of volumes ``[B·N, C, Z, Y, X]`` that are zero where their camera does not see."""
    return volumes.unflatten(0, sees.shape[:2]).sum(dim=1) / sees.sum(1, keepdim=True).clamp(min=1)


def eager(features, projection):
    (u, v, sees), (height, width) = pixels_and_mask(features, projection), features.shape[3:]
    where = torch.stack([(2 * u + 1) / width - 1, (2 * v + 1) / height - 1], dim=-1)
    where = torch.where(sees[..., None], where, -3).flatten(0, 1).flatten(1, 2)
    volumes = F.grid_sample(features.flatten(0, 1).float(), where, align_corners=False)
    return mean_of(volumes.unflatten(2, sees.shape[2:4]), sees).to(features.dtype)


def folded(features, projection):
    batch = features.flatten(0, 1), None, projection.flatten(0, 1)
    volumes = dp_kernels.frustum_to_voxel(*batch, GRID, None)
    return mean_of(volumes, pixels_and_mask(features, projection)[2])


@both_directions
@pytest.mark.parametrize("degrees", [0, 5.4])
def test_six_cameras_without_depth(degrees, backward, race):
    rig, features, projection = images(degrees)
    race(
        f"frustum_to_voxel Simple-BEV, {rig}",
        lambda x: dp_kernels.frustum_to_voxel(x, None, projection, GRID, None, reduce="mean"),
        {"eager": lambda x: eager(x, projection), "folded": lambda x: folded(x, projection)},
        [features],
        backward=backward,
        # In float32, the rivals count a few voxels at an image's border as seen that are not.
        tolerance=max(TOLERANCE, 5e-3),
    )


@pytest.mark.headline_where(kernels="chosen")
@each_kernel
@both_directions
def test_frustum_to_bev_of_six_cameras(backward, kernel_suffix, race):
    rig, features, projection = images(5.4, channels=32)
    bins = DepthBins(1, 60, 59, "uniform")
    depth = torch.randn(*features.shape[:2], 59, *features.shape[3:]).softmax(dim=2).to(features)
    weight = torch.randn(64, 32 * GRID.shape[2]).to(features)

    def bound(op):
        return lambda f, d, w: op(f, d, projection, GRID, bins, w)

    race(
        f"frustum_to_bev with depth, {rig}{kernel_suffix}",
        bound(dp_kernels.frustum_to_bev),
        {name: bound(rival) for name, rival in bev_rivals(backward).items()},
        [features, depth, weight],
        backward=backward,
        tolerance=TOLERANCE,
    )
