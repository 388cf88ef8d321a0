"""Ray casting, against a walk in PyTorch that steps all the unfinished rays at once."""

import math
from functools import partial

import pytest
import torch

from benchmarks.workloads import DEVICE, compiler_settings, sized
from diffpillars.metrics.occupancy import OCC3D_GRID, lidar_directions
from dp_kernels import VoxelGrid, cast_rays
from tests.kernels.streets import FREE, lidar_origins, street

STEPS = 4  # between removals of the finished rays


def step(occupied, index, left, times, paces, strides):
    """Moves each ray that has not ended to its next voxel. The axes are z, y and x, each a row."""
    is_z = times[0] <= torch.minimum(times[1], times[2])
    is_y = ~is_z & (times[1] <= times[2])
    is_next = torch.stack([is_z, is_y, ~(is_z | is_y)])
    is_last = is_next & (left == 0)
    goes_on = ~(occupied[index] | is_last[0] | is_last[1] | is_last[2])
    moves = is_next & goes_on
    index = index + strides[0].where(is_z, strides[1].where(is_y, strides[2])) * goes_on
    return goes_on, index, left - moves.int(), torch.where(moves, times + paces, times)


def walk(occupied, origins, directions, grid, step=step):
    """Amanatides and Woo's traversal in float64, for one sample's rays that start in the grid."""
    origins, directions = torch.broadcast_tensors(origins.double(), directions.double())
    shape = origins.shape
    lower, cell, sizes = origins.new_tensor([grid.lower, grid.cell_size, grid.shape])[..., None]
    start = ((origins.reshape(-1, 3).T - lower) / cell).flip(0).contiguous()
    unit = (directions / directions.norm(dim=-1, keepdim=True)).reshape(-1, 3).T
    velocity = (unit / cell).flip(0).contiguous()
    is_forwards, voxel = velocity >= 0, start.floor()
    paces = 1 / velocity.abs()
    times = (voxel + is_forwards - start).abs() * paces
    left = torch.where(is_forwards, sizes.flip(0) - 1 - voxel, voxel).int()
    strides = start.new_tensor([[math.prod(grid.shape[:2])], [grid.shape[0]], [1]])
    index = (voxel * strides).sum(0).int()
    strides = strides.where(is_forwards, -strides).int()

    rays = torch.arange(len(index), device=index.device)
    ends, distances = torch.empty_like(index), torch.empty_like(times[0])
    flat = occupied.flatten()
    while len(rays):
        for _ in range(STEPS):
            goes_on, index, left, times = step(flat, index, left, times, paces, strides)
        kept = goes_on.nonzero()[:, 0]
        if len(kept) <= 0.8 * len(rays):
            ends[rays], distances[rays] = index, times.amin(0)
            rays, index = rays[kept], index[kept]
            columns = kept.expand(3, -1)
            left, times, paces, strides = (
                x.gather(1, columns) for x in (left, times, paces, strides)
            )
    voxels = torch.stack(torch.unravel_index(ends.long(), occupied.shape[1:])[::-1], dim=-1)
    return distances.float().view(shape[:-1]), voxels.view(shape)


def occ3d(origins):
    directions = lidar_directions().float()[:: sized(1, 100)]
    occupied = street(OCC3D_GRID) != FREE
    return OCC3D_GRID, occupied[None], lidar_origins(origins)[None, :, None], directions


def scattered(count):
    """Rays that share nothing, in a grid of odd sizes of which 1% is occupied."""
    grid = VoxelGrid((0, 0, 0), (9, 7, 5), (157, 93, 41))
    origins = torch.rand(1, sized(count, 99), 3) * 4.9
    return grid, torch.rand(1, 41, 93, 157) < 0.01, origins, torch.randn_like(origins)


WORKLOADS = {
    "Occ3D, 8 × 14,040 rays": partial(occ3d, 8),
    "Occ3D, 14,040 rays": partial(occ3d, 1),
    "157 × 93 × 41, 50,001 scattered rays": partial(scattered, 50_001),
}


@pytest.mark.parametrize("name", WORKLOADS, ids=["occ3d-8", "occ3d-1", "scattered"])
def test_cast_rays(name, race):
    grid, *inputs = WORKLOADS[name]()
    fused = torch.compile(step, dynamic=True, **compiler_settings())
    race(
        f"cast_rays {name}",
        partial(cast_rays, grid=grid),
        {"PyTorch": partial(walk, grid=grid), "compiled": partial(walk, grid=grid, step=fused)},
        [x.to(DEVICE) for x in inputs],
    )


def test_ten_times_the_rays(race):
    grid, *inputs = scattered(1_000_000)
    occupied, origins, directions = (x.to(DEVICE) for x in inputs)
    fewer = {
        f"{count:,} rays": partial(
            cast_rays, occupied, origins[:, :count], directions[:, :count], grid
        )
        for count in (100_000, 10_000)
    }
    race(
        "cast_rays 1,000,000 scattered rays",
        partial(cast_rays, grid=grid),
        {},
        [occupied, origins, directions],
        besides=fewer,
    )
