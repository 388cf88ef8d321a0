"""Scatters image features along their depth distributions into voxels, as Lift-Splat-Shoot does."""

import math
from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels._core.layouts import empty_channels_last, empty_image_gradient
from dp_kernels.calls import checked
from dp_kernels.checks import FLOATS, INTEGERS, Arguments
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare
from dp_kernels.structures import VoxelGrid


@CudaKernel
def _frustum_cells(
    projection: Tensor,
    depths: Tensor,
    height: int,
    width: int,
    metric: list[float],
    shape: list[int],
) -> Tensor:
    """Finds the cells. `metric` is the grid's lower corner and cell size, `shape` its (X, Y, Z)."""
    sizes = *projection.shape[:2], depths.shape[0], height, width
    return projection.new_empty(sizes, dtype=torch.int32)


@CudaKernel
def _bev_pool(
    features: Tensor, depth: Tensor, cells: Tensor, shape: list[int], deterministic: bool
) -> Tensor:
    nx, ny, nz = shape
    return empty_channels_last(features, (features.shape[0], features.shape[2], nz, ny, nx))


@CudaKernel
def _bev_pool_backward(
    grad: Tensor, features: Tensor, depth: Tensor, cells: Tensor
) -> tuple[Tensor, Tensor]:
    return empty_image_gradient(features), depth.new_empty(depth.shape)


_bev_pool.differentiable(
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]),
    lambda ctx, grad: (*_bev_pool_backward(grad, *ctx.saved_tensors), None, None, None),
)


def _example_grid(make: Examples) -> VoxelGrid:
    return VoxelGrid((-4, -3, 0), (4, 3, 1.6), make.sizes((11, 7, 3), (37, 29, 3)))


def _cells_example(make: Examples) -> dict[str, Any]:
    size = make.sizes((5, 8), (20, 41))
    projection = torch.stack([make.projections(size), make.projections(size).flip(0)])
    depths = 5 + 10 * make.constant(make.sizes(6, 12))
    return {"projection": projection, "depths": depths, "size": size, "grid": _example_grid(make)}


def _pool_example(make: Examples) -> dict[str, Any]:
    channels, depths, size = make.sizes((4, 6, (5, 8)), (37, 12, (20, 41)))
    grid = _example_grid(make)
    runs = make.integers(math.prod(grid.shape) + 9, 2, 3, depths, 1, size[1]) - 4
    cells = (runs + make.integers(2, 2, 3, depths, *size)).int()
    images = {"features": make.leaf(2, 3, channels, *size), "depth": make.leaf(*cells.shape)}
    return images | {"cells": cells, "grid": grid}


@declare(_frustum_cells, _cells_example)
def frustum_cells(
    projection: Tensor, depths: Tensor, size: tuple[int, int], grid: VoxelGrid
) -> Tensor:
    """Returns the grid cell of each pixel at each depth, as the int32 `cells` of `bev_pool`.

    Pixel (u, v) at depth w is the point that `projection` maps to (u·w, v·w, w). It is found in
    float64. A cell includes its lower faces, but not its upper ones. There is no gradient.

    Args:
        projection: ``[B, N, 3, 4]``, from the grid's frame to each camera's feature map.
        depths: ``[D]``, in the grid's unit of length.
        size: the feature map's (height, width).

    Returns:
        ``[B, N, D, H, W]``: (z·Y + y)·X + x, or -1 if the point is outside the grid or not finite.
    """
    call = _check_cells("frustum_cells", projection, depths, size, grid)
    given = projection.double().contiguous(), depths.double().contiguous()
    return call.run(_frustum_cells, *given, *call.derived)


@declare(_bev_pool, _pool_example, autocasts=True)
def bev_pool(features: Tensor, depth: Tensor, cells: Tensor, grid: VoxelGrid) -> Tensor:
    """Returns each voxel's sum of depth × features over the points in its cell.

    This is the view transform of Lift-Splat-Shoot, BEVDet and BEVFusion. It neither sorts the
    points nor stores their products, and it sums in at least float32. Gradients reach `features`
    and `depth`, and are deterministic. On a GPU the result is deterministic only under
    ``torch.use_deterministic_algorithms(True)``.

    Args:
        features: ``[B, N, C, H, W]``, from N cameras.
        depth: ``[B, N, D, H, W]``, the weight of each pixel at each of D depths.
        cells: integers ``[B, N, D, H, W]``, as `frustum_cells` gives. A point is skipped if its
            cell is negative or beyond the grid.

    Returns:
        ``[B, C, Z, Y, X]``, with channels-last strides.
    """
    call = _check_pool("bev_pool", features, depth, cells, grid)
    if cells.dtype != torch.int32:  # a cell past 2³¹ must not wrap around into the grid
        cells = cells.long().clamp(-1, 2**31 - 1).int()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return call.run(
        _bev_pool, *call.autocast(features, depth), cells, call.derived, is_deterministic
    )


@checked
def _check_cells(
    check: Arguments, projection: Tensor, depths: Tensor, size: tuple[int, int], grid: VoxelGrid
) -> tuple[Any, ...]:
    check.tensor("projection", projection, "B N 3 4")
    check.tensor("depths", depths, "D", (*FLOATS, *INTEGERS))
    check.constant("projection", projection)
    check.constant("depths", depths)
    sides = check.image_size(size)
    shape = _check_grid(check, grid)
    metric = [float(length) for length in (*grid.lower, *grid.cell_size)]
    return *sides, metric, shape


@checked
def _check_pool(
    check: Arguments, features: Tensor, depth: Tensor, cells: Tensor, grid: VoxelGrid
) -> list[int]:
    check.tensor("features", features, "B N C H W")
    check.tensor("depth", depth, "B N D H W")
    check.tensor("cells", cells, "B N D H W", INTEGERS)
    check.one_dtype(features=features, depth=depth)
    return _check_grid(check, grid)


def _check_grid(check: Arguments, grid: VoxelGrid) -> list[int]:
    check.instance("grid", grid, VoxelGrid)
    if math.prod(grid.shape) >= 2**31:
        raise ValueError(f"{check.op}: the grid must have fewer than 2³¹ cells, got {grid.shape}")
    return list(grid.shape)
