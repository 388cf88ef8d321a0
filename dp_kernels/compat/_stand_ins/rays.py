"""The `dvr` extension with which RayIoU casts its rays."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dp_kernels import VoxelGrid, cast_rays


def render_forward(
    sigma: Tensor, origin: Tensor, points: Tensor, tindex: Tensor, grid: Sequence[int], phase: str
) -> list[Tensor]:
    """Returns each ray's distance, the distance of its point, and its voxel (x, y, z) as floats.

    All are in units of voxels. Both distances are -1 for padding, and if a ray misses the grid.

    Args:
        sigma: ``[B, T, Z, Y, X]``, in which a voxel over ½ is occupied. T may be 1 for all times.
        origin: ``[B, T, 3]``, where the rays of each time start.
        points: ``[B, M, 3]``, a point on each ray.
        tindex: ``[B, M]``, each ray's time, which is negative for padding.
        phase: "test", or "train" to limit a point's distance to where its ray leaves the grid.
    """
    if phase not in ("test", "train"):
        raise ValueError(f'render_forward: phase must be "test" or "train", got {phase!r}')
    _, times, nz, ny, nx = sigma.shape
    voxels = VoxelGrid((0, 0, 0), (nx, ny, nz), (nx, ny, nz))
    time = tindex.long().unsqueeze(2)
    origins = origin.take_along_dim(time.clamp(min=0), dim=1).double()
    directions = points[..., :3] - origins
    occupied = sigma > 0.5
    distance, voxel = cast_rays(occupied[:, 0], origins, directions, voxels)
    for t in range(1, times):
        later_distance, later_voxel = cast_rays(occupied[:, t], origins, directions, voxels)
        distance = later_distance.where(time[..., 0] == t, distance)
        voxel = later_voxel.where(time == t, voxel)
    length = directions.norm(dim=2)
    if phase == "train":
        nothing = torch.zeros_like(occupied[:, 0])
        length = length.minimum(cast_rays(nothing, origins, directions, voxels)[0])
    is_cast = (tindex >= 0) & (distance >= 0)
    return [
        distance.where(is_cast, -1).float(),
        length.where(is_cast, -1).float(),
        voxel.where(is_cast.unsqueeze(2), 0).float(),
    ]
