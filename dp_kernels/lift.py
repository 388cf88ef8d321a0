"""Lifts image features along their depth distributions into voxels and the bird's-eye view.

The results, and the gradients of the images and voxels, are channels-last. A torch op cannot take a
`VoxelGrid` or `DepthBins`, so the kernels get the plain numbers that `_geometry` returns.
"""

from typing import Any, Literal

from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels._core.geometry import spacing_code
from dp_kernels._core.layouts import empty_channels_last, empty_image_gradient
from dp_kernels.calls import checked
from dp_kernels.checks import Arguments
from dp_kernels.dispatch import TritonKernel
from dp_kernels.ops import declare
from dp_kernels.structures import DepthBins, VoxelGrid

PlainGeometry = tuple[list[float], list[int], int, bool]  # the fields of `_core.geometry.Geometry`
Reduce = Literal["sum", "mean"]


def _image_gradients(features: Tensor, depth: Tensor | None) -> tuple[Tensor, Tensor]:
    """Allocates the gradients of the features and the depth. Without a depth, the last is empty."""
    grad_depth = features.new_empty(0) if depth is None else empty_image_gradient(depth)
    return empty_image_gradient(features), grad_depth


@TritonKernel
def _frustum_to_voxel(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
    mean: bool,
) -> Tensor:
    nx, ny, nz = shape
    return empty_channels_last(features, (features.shape[0], features.shape[-3], nz, ny, nx))


@TritonKernel
def _frustum_to_voxel_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    return _image_gradients(features, depth)


@TritonKernel
def _bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    return empty_channels_last(voxels, (voxels.shape[0], weight.shape[0], *voxels.shape[3:]))


@TritonKernel
def _bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return empty_channels_last(voxels, voxels.shape), weight.new_empty(weight.shape)


@TritonKernel
def _frustum_to_bev(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
    mean: bool,
) -> Tensor:
    nx, ny, _ = shape
    return empty_channels_last(features, (features.shape[0], weight.shape[0], ny, nx))


@TritonKernel
def _frustum_to_bev_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
    mean: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return *_image_gradients(features, depth), weight.new_empty(weight.shape)


def _save_frustum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-4])
    ctx.geometry = inputs[-4:]
    ctx.has_depth = inputs[1] is not None


def _voxel_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, depth = _frustum_to_voxel_backward(grad, *ctx.saved_tensors, *ctx.geometry)
    return features, depth if ctx.has_depth else None, None, None, None, None, None


def _bev_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, depth, weight = _frustum_to_bev_backward(grad, *ctx.saved_tensors, *ctx.geometry)
    return features, depth if ctx.has_depth else None, None, weight, None, None, None, None


_frustum_to_voxel.differentiable(_save_frustum, _voxel_gradients)
_frustum_to_bev.differentiable(_save_frustum, _bev_gradients)
_bev_collapse.differentiable(
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, grad: _bev_collapse_backward(grad, *ctx.saved_tensors),
)


def _voxel_example(make: Examples) -> dict[str, Any]:
    channels, bins, image, cells = make.sizes(
        (4, 6, (5, 8), (11, 7, 3)), (64, 12, (20, 31), (37, 29, 3))
    )
    images = {"features": make.leaf(2, channels, *image), "depth": make.leaf(2, bins, *image)}
    space = {"grid": VoxelGrid((-4, -3, 0), (4, 3, 1.6), cells), "bins": DepthBins(5, 15, bins)}
    return images | {"projection": make.projections(image)} | space


def _example_weight(make: Examples) -> Tensor:
    return make.leaf(*make.sizes((5, 4 * 3), (64, 64 * 3)))


def _collapse_example(make: Examples) -> dict[str, Any]:
    shape = make.sizes((2, 4, 3, 7, 11), (2, 64, 3, 29, 37))
    return {"voxels": make.leaf(*shape), "weight": _example_weight(make)}


def _bev_example(make: Examples) -> dict[str, Any]:
    return _voxel_example(make) | {"weight": _example_weight(make)}


@declare(_frustum_to_voxel, _voxel_example, autocasts=True)
def frustum_to_voxel(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins | None,
    *,
    reduce: Reduce = "sum",
) -> Tensor:
    """Returns the volume features × depth, sampled at each voxel's centre without being built.

    The sample is trilinear with zero padding, as ``grid_sample(align_corners=True)`` gives. A voxel
    is zero if it is behind the camera, or if its pixel or its depth bin is not a finite real
    number. Gradients reach `features` and `depth`. On a GPU they are deterministic only under
    ``torch.use_deterministic_algorithms(True)``.

    The three tensors may all have an axis of N cameras after B. Their samples are then added up
    voxel by voxel, so no camera's own volume is stored.

    Args:
        features: ``[B, C, H, W]`` or ``[B, N, C, H, W]``.
        depth: ``[B, D, H, W]`` or ``[B, N, D, H, W]``, the weight of each of the D `bins`. If this
            and `bins` are None, a voxel is the bilinear sample of the features alone.
        projection: ``[B, 3, 4]`` or ``[B, N, 3, 4]``, from the grid's frame to each feature map.
        reduce: "mean" divides a voxel by the number of cameras that see it, if any does. A camera
            sees it if w > 0, −1 < u < W and −1 < v < H, whatever its depth bin.

    Returns:
        ``[B, C, Z, Y, X]``, with channels-last strides.
    """
    call = _check_to_voxel("frustum_to_voxel", features, depth, projection, grid, bins, reduce)
    return call.run(_frustum_to_voxel, *call.autocast(features, depth), projection, *call.derived)


@declare(_bev_collapse, _collapse_example, autocasts=True)
def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    """Returns a linear map of each column of voxels. Both arguments get gradients.

    Args:
        voxels: ``[B, C, Z, Y, X]``.
        weight: ``[C_out, C·Z]``, in which column c·Z + z belongs to channel c at level z.

    Returns:
        ``[B, C_out, Y, X]``, with channels-last strides.
    """
    call = _check_collapse("bev_collapse", voxels, weight)
    return call.run(_bev_collapse, *call.autocast(voxels, weight))


@declare(_frustum_to_bev, _bev_example, autocasts=True)
def frustum_to_bev(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins | None,
    weight: Tensor,
    *,
    reduce: Reduce = "sum",
) -> Tensor:
    """Returns the bird's-eye view ``[B, C_out, Y, X]`` of image features, channels-last.

    This is ``bev_collapse(frustum_to_voxel(features, depth, projection, grid, bins), weight)``, and
    those two describe the arguments. It stores neither the frustum volume nor the voxels, in the
    forward or the backward pass. Gradients reach `features`, `depth` and `weight`.
    """
    call = _check_to_bev("frustum_to_bev", weight, features, depth, projection, grid, bins, reduce)
    features, depth, weight = call.autocast(features, depth, weight)
    return call.run(_frustum_to_bev, features, depth, projection, weight, *call.derived)


@checked
def _check_to_voxel(
    check: Arguments, features: Tensor, depth: Tensor | None, *space: Any
) -> PlainGeometry:
    geometry = _check_frustum(check, features, depth, *space)
    check.one_dtype(features=features, depth=depth)
    return geometry


@checked
def _check_collapse(check: Arguments, voxels: Tensor, weight: Tensor) -> None:
    check.tensor("voxels", voxels, "B C Z Y X")
    _check_plane(check, "voxels", *voxels.shape[3:])
    _check_weight(check, weight, voxels.shape[2])
    check.one_dtype(voxels=voxels, weight=weight)


@checked
def _check_to_bev(
    check: Arguments, weight: Tensor, features: Tensor, depth: Tensor | None, *space: Any
) -> PlainGeometry:
    geometry = _check_frustum(check, features, depth, *space)
    _, shape, _, _ = geometry
    _check_weight(check, weight, levels=shape[2])
    check.one_dtype(features=features, depth=depth, weight=weight)
    return geometry


def _check_frustum(
    check: Arguments,
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins | None,
    reduce: Reduce,
) -> PlainGeometry:
    check.instance("grid", grid, VoxelGrid)
    check_reduce(check, reduce)
    if (depth is None) != (bins is None):
        raise TypeError(f"{check.op}: depth and bins must both be given, or both be None")
    images = "B N" if getattr(features, "ndim", 4) > 4 else "B"
    check.tensor("features", features, f"{images} C H W")
    if depth is not None and bins is not None:
        check.instance("bins", bins, DepthBins)
        check.sizes["bins.count"] = bins.count
        check.tensor("depth", depth, f"{images} bins.count H W")
    check.tensor("projection", projection, f"{images} 3 4")
    check.count("the features' height", features.shape[-2], least=1)
    check.count("the features' width", features.shape[-1], least=1)
    check.constant("projection", projection)
    _check_plane(check, "the features", *features.shape[-2:])
    _check_plane(check, "the grid", *grid.shape[:2])
    return _geometry(grid, bins, reduce)


def check_reduce(check: Arguments, reduce: Reduce) -> None:
    if reduce not in ("sum", "mean"):
        raise ValueError(f'{check.op}: reduce must be "sum" or "mean", got {reduce!r}')


def _check_plane(check: Arguments, name: str, first: int, second: int) -> None:
    """Limits a plane's size, since the kernels index within one plane with 32-bit integers."""
    if first * second > 2**30:
        raise ValueError(
            f"{check.op}: {name} may have at most 2³⁰ cells in a plane, got {first} x {second}"
        )


def _check_weight(check: Arguments, weight: Tensor, levels: int) -> None:
    check.sizes["C·Z"] = check.sizes["C"] * levels
    check.tensor("weight", weight, "C_out C·Z")


def _geometry(grid: VoxelGrid, bins: DepthBins | None, reduce: Reduce) -> PlainGeometry:
    """Returns the grid and the bins as the kernels' last four arguments."""
    first = [low + step / 2 for low, step in zip(grid.lower, grid.cell_size, strict=True)]
    bins = bins or DepthBins(0, 1, 1)  # which the kernels then ignore
    metric = [*first, *grid.cell_size, float(bins.near), float(bins.far)]
    return metric, list(grid.shape), spacing_code(bins), reduce == "mean"
