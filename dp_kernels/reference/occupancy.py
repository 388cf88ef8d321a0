"""Casts rays by sorting the times at which they cross every face of the grid, in float64."""

import math

import torch
from torch import Tensor

from dp_kernels.structures import RayHits, VoxelGrid


def cast_rays(occupied: Tensor, origins: Tensor, directions: Tensor, grid: VoxelGrid) -> RayHits:
    dtype = torch.promote_types(torch.result_type(origins, directions), torch.float32)
    origins, directions = torch.broadcast_tensors(origins.double(), directions.double())
    samples = torch.arange(len(occupied), device=occupied.device)
    samples = samples.view(-1, *[1] * max(origins.dim() - 1, 1))
    origins, directions, _ = torch.broadcast_tensors(origins, directions, samples)

    cell = origins.new_tensor(grid.cell_size)
    start = (origins - origins.new_tensor(grid.lower)) / cell
    velocity = directions / directions.abs().amax(-1, keepdim=True)
    is_valid = (start.isfinite() & velocity.isfinite()).all(-1, keepdim=True)
    voxels, exits = _path(start.where(is_valid, 0), (cell / velocity).where(is_valid, 1), grid)

    is_inside = ((voxels >= 0) & (voxels < voxels.new_tensor(grid.shape))).all(-1)
    is_inside &= is_valid & exits.isfinite()
    voxels = voxels.where(is_inside[..., None], 0)
    x, y, z = voxels.unbind(-1)
    is_hit = is_inside & (occupied[samples, z, y, x] > 0.5)
    steps = torch.arange(exits.shape[-1], device=exits.device)
    last_inside = steps.where(is_inside, 0).amax(-1, keepdim=True)
    end = steps.where(is_hit, last_inside).amin(-1, keepdim=True)

    distance = exits.gather(-1, end) * velocity.norm(dim=-1, keepdim=True)
    distance = distance.where(is_inside.gather(-1, end), -1).squeeze(-1)
    return RayHits(distance.to(dtype), voxels.take_along_dim(end[..., None], -2).squeeze(-2))


def _path(start: Tensor, pace: Tensor, grid: VoxelGrid) -> tuple[Tensor, Tensor]:
    """Returns the voxels ``[..., S, 3]`` that each ray passes, and when it leaves each.

    `start` is in voxels, and `pace` is the signed time to cross one. All that lies beyond one side
    of the grid counts as one voxel.
    """
    first = start.floor().clamp(min=-1).minimum(start.new_tensor(grid.shape))
    is_backwards = (pace < 0) & pace.isfinite()
    times = []
    axes = []
    for axis in 2, 1, 0:  # the order in which ties are broken
        faces = torch.arange(grid.shape[axis] + 1, device=start.device)
        is_ahead = (faces > first[..., axis, None]) != is_backwards[..., axis, None]
        time = ((faces - start[..., axis, None]) * pace[..., axis, None]).abs()
        times.append(time.where(is_ahead, math.inf))
        axes.append(torch.full_like(faces, axis))
    exits, order = torch.cat(times, dim=-1).sort(stable=True)
    is_crossed = torch.cat(axes)[order][..., None] == torch.arange(3, device=start.device)
    moves = is_crossed * torch.where(is_backwards, -1, 1)[..., None, :]
    return first.long()[..., None, :] + moves.cumsum(-2) - moves, exits
