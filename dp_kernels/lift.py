"""Lifts image features along their depth distributions into voxels and the bird's-eye view.

The registered ops take their channels last: features ``[B, H, W, C]``, depth ``[B, H, W, D]``,
voxels ``[B, Z, Y, X, C]``, weight ``[Z, C, O]`` and the bird's-eye map ``[B, Y, X, O]``.
"""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import Arguments
from dp_kernels.dispatch import register
from dp_kernels.structures import SPACINGS, DepthBins, VoxelGrid


def frustum_to_voxel(
    features: Tensor, depth: Tensor, projection: Tensor, grid: VoxelGrid, bins: DepthBins
) -> Tensor:
    """Samples the volume features × depth at every voxel's centre, without building it.

    The sample is trilinear with zero padding, as ``grid_sample(align_corners=True)`` gives. A
    voxel behind the camera, with no real depth bin, or with a non-finite projection is zero.
    Gradients reach `features` and `depth`. On a GPU they repeat exactly only under
    ``torch.use_deterministic_algorithms(True)``.

    Args:
        features: ``[B, C, H, W]``.
        depth: ``[B, D, H, W]``, the weight of each of the D `bins`.
        projection: ``[B, 3, 4]``, from the grid's frame to feature-map coordinates.

    Returns:
        ``[B, C, Z, Y, X]``, with channels-last strides.
    """
    check = _check_frustum("frustum_to_voxel", features, depth, projection, grid, bins)
    features, depth = check.one_dtype(features=features, depth=depth)
    voxels = _frustum_to_voxel(
        features.movedim(1, -1), depth.movedim(1, -1), projection, *_geometry(grid, bins)
    )
    return voxels.movedim(-1, 1)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    """Mixes each column of voxels into one bird's-eye cell. Gradients reach both arguments.

    Args:
        voxels: ``[B, C, Z, Y, X]``.
        weight: ``[C_out, C·Z]``, in which column c·Z + z belongs to channel c at level z.

    Returns:
        ``[B, C_out, Y, X]``, with channels-last strides.
    """
    check = Arguments("bev_collapse")
    check.tensor("voxels", voxels, "B C Z Y X")
    _check_plane(check, "voxels", *voxels.shape[3:])
    weight = _weight_by_level(check, weight, voxels.shape[2])
    voxels, weight = check.one_dtype(voxels=voxels, weight=weight)
    return _bev_collapse(voxels.movedim(1, -1), weight).movedim(-1, 1)


def frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins,
    weight: Tensor,
) -> Tensor:
    """`bev_collapse` of `frustum_to_voxel`, storing neither volume, forward or backward."""
    check = _check_frustum("frustum_to_bev", features, depth, projection, grid, bins)
    weight = _weight_by_level(check, weight, grid.shape[2])
    features, depth, weight = check.one_dtype(features=features, depth=depth, weight=weight)
    bev = _frustum_to_bev(
        features.movedim(1, -1), depth.movedim(1, -1), projection, weight, *_geometry(grid, bins)
    )
    return bev.movedim(-1, 1)


def _check_frustum(
    op: str, features: Tensor, depth: Tensor, projection: Tensor, grid: VoxelGrid, bins: DepthBins
) -> Arguments:
    check = Arguments(op)
    check.instance("grid", grid, VoxelGrid)
    check.instance("bins", bins, DepthBins)
    check.sizes["bins.count"] = bins.count
    check.tensor("features", features, "B C H W")
    check.tensor("depth", depth, "B bins.count H W")
    check.tensor("projection", projection, "B 3 4")
    check.count("the features' height", features.shape[2], least=1)
    check.count("the features' width", features.shape[3], least=1)
    check.constant("projection", projection)
    _check_plane(check, "the features", *features.shape[2:])
    _check_plane(check, "the grid", *grid.shape[:2])
    return check


def _check_plane(check: Arguments, name: str, first: int, second: int) -> None:
    """A place in one plane is a 32-bit number. Offsets across planes and channels have 64 bits."""
    if first * second > 2**30:
        raise ValueError(f"{check.op}: {name} may have 2³⁰ cells a level, got {first} x {second}")


def _weight_by_level(check: Arguments, weight: Tensor, levels: int) -> Tensor:
    channels = check.sizes["C"]
    check.sizes["C·Z"] = channels * levels
    check.tensor("weight", weight, "C_out C·Z")
    return weight.unflatten(1, (channels, levels)).permute(2, 1, 0)


def _geometry(grid: VoxelGrid, bins: DepthBins) -> tuple[list[float], list[int], int]:
    """(first voxel's centre, voxel size, near, far), the grid's shape, and the spacing's number."""
    first = [low + step / 2 for low, step in zip(grid.lower, grid.cell_size, strict=True)]
    metric = [*first, *grid.cell_size, float(bins.near), float(bins.far)]
    return metric, list(grid.shape), SPACINGS.index(bins.spacing)


@register("lift")
def _frustum_to_voxel(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    return features.new_empty(features.shape[0], *shape[::-1], features.shape[3])


@register("lift")
def _frustum_to_voxel_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> tuple[Tensor, Tensor]:
    return grad.new_empty(features.shape), grad.new_empty(depth.shape)


@register("lift")
def _bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    return voxels.new_empty(voxels.shape[0], *voxels.shape[2:4], weight.shape[2])


@register("lift")
def _bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return grad.new_empty(voxels.shape), grad.new_empty(weight.shape)


@register("lift")
def _frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    return features.new_empty(features.shape[0], shape[1], shape[0], weight.shape[2])


@register("lift")
def _frustum_to_bev_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return grad.new_empty(features.shape), grad.new_empty(depth.shape), grad.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
    ctx.geometry = [x for x in inputs if not isinstance(x, Tensor)]


def _voxel_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, depth = _frustum_to_voxel_backward(grad, *ctx.saved_tensors, *ctx.geometry)
    return features, depth, None, None, None, None


def _collapse_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return _bev_collapse_backward(grad, *ctx.saved_tensors)


def _bev_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, depth, weight = _frustum_to_bev_backward(grad, *ctx.saved_tensors, *ctx.geometry)
    return features, depth, None, weight, None, None, None


torch.library.register_autograd(
    "dp_kernels::frustum_to_voxel", _voxel_gradients, setup_context=_save
)
torch.library.register_autograd(
    "dp_kernels::bev_collapse", _collapse_gradients, setup_context=_save
)
torch.library.register_autograd("dp_kernels::frustum_to_bev", _bev_gradients, setup_context=_save)
