"""Casts rays through an occupancy grid."""

import math
from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import checked
from dp_kernels.checks import FLOATS, INTEGERS, Arguments, widened
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare
from dp_kernels.structures import RayHits, VoxelGrid


@CudaKernel
def _cast_rays(
    occupied: Tensor, origins: Tensor, directions: Tensor, metric: list[float]
) -> tuple[Tensor, Tensor]:
    """Casts rays ``[B, F, M, 3]`` of any strides. `metric` is the lower corner and cell size."""
    distances = origins.new_empty(origins.shape[:-1])
    voxels = origins.new_empty(origins.shape, dtype=torch.int64)
    return distances, voxels


def _example(make: Examples) -> dict[str, Any]:
    (nx, ny, nz), count = make.sizes(((11, 7, 3), 50), ((37, 29, 9), 700))
    return {
        "occupied": make.constant(2, nz, ny, nx) < 0.05,
        "origins": 8 * make.constant(2, 3, 1, 3) - 4,  # some are above or below the grid
        "directions": make.constant(2, 1, count, 3) - 0.5,
        "grid": VoxelGrid((-5, -4, -2), (5, 4, 2), (nx, ny, nz)),
    }


@declare(_cast_rays, _example)
def cast_rays(occupied: Tensor, origins: Tensor, directions: Tensor, grid: VoxelGrid) -> RayHits:
    """Returns the first occupied voxel on each ray, and the distance at which the ray leaves it.

    A ray that meets no occupied voxel gives its last voxel inside the grid. One that never enters
    the grid, has no direction or is not finite gives the distance -1 and the voxel (0, 0, 0).

    A voxel includes its lower faces, but not its upper ones. Through an edge or a corner, a ray
    steps along z first, then y, then x. The walk is made in float64, and has no gradient.

    Args:
        occupied: ``[B, Z, Y, X]``. A voxel is occupied if it is true, or its value exceeds 0.5.
        origins: ``[B, ..., 3]``, in the grid's units of length.
        directions: ``[B, ..., 3]``, of any length. It broadcasts with `origins`, and samples may
            share their rays. So ``[B, T, 1, 3]`` and ``[M, 3]`` cast M rays from each of T origins.

    Returns:
        The distances ``[B, ...]``, which are float64 if the origins or the directions are and
            otherwise float32, and the voxels' (x, y, z) as int64 ``[B, ..., 3]``.
    """
    call = _check("cast_rays", occupied, origins, directions, grid)
    shape = call.derived
    if occupied.dtype != torch.bool:
        occupied = occupied > (0.5 if occupied.is_floating_point() else 0)
    dtype = widened(torch.promote_types(origins.dtype, directions.dtype))
    count = shape[-2] if len(shape) > 2 else 1
    fans = shape[0], math.prod(shape[1:-2]), count, 3
    rays = [x.detach().to(dtype).expand(shape).reshape(fans) for x in (origins, directions)]
    metric = [float(x) for x in (*grid.lower, *grid.cell_size)]
    distances, voxels = call.run(_cast_rays, occupied.contiguous(), *rays, metric)
    return RayHits(distances.view(shape[:-1]), voxels.view(shape))


@checked
def _check(
    check: Arguments, occupied: Tensor, origins: Tensor, directions: Tensor, grid: VoxelGrid
) -> tuple[int, ...]:
    """Returns the shape ``[B, ..., 3]`` to which the rays broadcast."""
    check.instance("grid", grid, VoxelGrid)
    if math.prod(grid.shape) >= 2**31:
        raise ValueError(f"{check.op}: grid must have fewer than 2³¹ voxels, got {grid.shape}")
    check.sizes |= dict(zip("XYZ", grid.shape, strict=True))
    check.tensor("occupied", occupied, "B Z Y X", (torch.bool, *FLOATS, *INTEGERS))
    for name, vectors in ("origins", origins), ("directions", directions):
        check.tensor(name, vectors, "... 3")
        check.constant(name, vectors)

    axes = max(origins.dim(), directions.dim(), 2)
    shape = [occupied.shape[0], *[1] * (axes - 1)]
    for vectors in origins, directions:
        for axis, size in enumerate(vectors.shape, start=axes - vectors.dim()):
            if axis > 0 and shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and size != shape[axis]:
                raise ValueError(
                    f"{check.op}: origins and directions must broadcast to [B={shape[0]}, ..., 3], "
                    f"got shapes {list(origins.shape)} and {list(directions.shape)}"
                )
    return tuple(shape)
