"""Pads and allocates for the lift's C++ passes. Signatures are in `dp_kernels.lift`.

The passes take their channels last, a plane's cells as one axis, and the weight as
``[Z, C, C_out]``.
"""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.layouts import empty_channels_last, weight_by_level, weight_from_levels
from dp_kernels._core.native import compiled_op
from dp_kernels.checks import widened

# The vector width that torch's own kernels use, so that ATEN_CPU_CAPABILITY limits ours too.
VECTOR_BYTES = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
PAD = 16  # as in csrc/common/matmul.h

_to_voxel = compiled_op("_to_voxel")
_to_voxel_backward = compiled_op("_to_voxel_backward")
_from_voxels, _from_voxels_backward = map(compiled_op, ("_from_voxels", "_from_voxels_backward"))
_to_bev = compiled_op("_to_bev")
_to_bev_backward = compiled_op("_to_bev_backward")


def _padded(tensor: Tensor, axes: int) -> Tensor:
    """Returns it contiguous, in at least float32, its last `axes` padded to multiples of `PAD`."""
    shape = *tensor.shape[:-axes], *(size + -size % PAD for size in tensor.shape[-axes:])
    if shape == tensor.shape:
        return tensor.contiguous().to(widened(tensor.dtype))
    padded = tensor.new_zeros(shape, dtype=widened(tensor.dtype))
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _image_gradient(padded: Tensor, image: Tensor | None, features: Tensor) -> Tensor:
    if image is None:
        return features.new_empty(0)
    gradient = padded if image.dim() == 5 else padded[:, 0]
    return gradient[..., : image.shape[-3]].to(image.dtype).contiguous().movedim(-1, -3)


def _frustum(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
    mean: bool,
) -> tuple[Tensor, Tensor, Tensor, list[float]]:
    """The passes always take a camera axis, and a depth with no bins in place of None."""
    depth = features[..., :0, :, :] if depth is None else depth
    if features.dim() == 4:
        features = features[:, None]
        depth = depth[:, None]
        projection = projection[:, None]
    images = _padded(features.movedim(2, -1), 1), depth.movedim(2, -1).to(widened(depth.dtype))
    return *images, projection.double().contiguous(), [*metric, shape[0], spacing, float(mean)]


def _cells(voxels: Tensor) -> Tensor:
    """Returns voxels ``[B, C, Z, Y, X]`` as ``[B, Z, Y·X, C]``."""
    return voxels.movedim(1, -1).flatten(2, 3)


def _level(bev: Tensor) -> Tensor:
    """Returns ``[B, C, Y, X]`` as a contiguous ``[B, 1, Y·X, C]``: a view, if channels-last."""
    return _cells(bev[:, :, None]).contiguous()


def frustum_to_voxel(
    features: Tensor, depth: Tensor | None, projection: Tensor, *grid: Any
) -> Tensor:
    voxels = empty_channels_last(features, (len(features), features.shape[-3], *grid[1][::-1]))
    _to_voxel(_cells(voxels), *_frustum(features, depth, projection, *grid))
    return voxels


def frustum_to_voxel_backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    frustum = _frustum(*inputs)
    grads = [t.new_zeros(t.shape) for t in frustum[:2]]
    _to_voxel_backward(*grads, _cells(grad), *frustum)
    return tuple(map(_image_gradient, grads, inputs, [inputs[0]] * 2))


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    bev = empty_channels_last(voxels, (len(voxels), len(weight), *voxels.shape[3:]))
    levels = _padded(weight_by_level(weight, *voxels.shape[1:3]), 2)
    _from_voxels(_level(bev), levels, VECTOR_BYTES, _cells(voxels))
    return bev


def bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    transposed = _padded(weight_by_level(weight, *voxels.shape[1:3]).mT, 2)
    grad_voxels = empty_channels_last(voxels, voxels.shape)
    grad_levels = transposed.new_empty(transposed.mT.shape)
    given = _level(grad), transposed, VECTOR_BYTES, _cells(voxels)
    _from_voxels_backward(_cells(grad_voxels), grad_levels, *given)
    return grad_voxels, weight_from_levels(grad_levels, weight, voxels.shape[1])


def frustum_to_bev(
    features: Tensor, depth: Tensor | None, projection: Tensor, weight: Tensor, *grid: Any
) -> Tensor:
    nx, ny, nz = grid[1]
    bev = empty_channels_last(features, (len(features), len(weight), ny, nx))
    levels = _padded(weight_by_level(weight, features.shape[-3], nz), 2)
    _to_bev(_level(bev), levels, VECTOR_BYTES, *_frustum(features, depth, projection, *grid))
    return bev


def frustum_to_bev_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    weight: Tensor,
    *grid: Any,
) -> tuple[Tensor, ...]:
    frustum = _frustum(features, depth, projection, *grid)
    channels = features.shape[-3]
    transposed = _padded(weight_by_level(weight, channels, grid[1][2]).mT, 2)
    *images, levels = (t.new_zeros(t.shape) for t in (*frustum[:2], transposed.mT))
    _to_bev_backward(*images, levels, _level(grad), transposed, VECTOR_BYTES, *frustum)
    grads = map(_image_gradient, images, (features, depth), [features] * 2)
    return *grads, weight_from_levels(levels, weight, channels)
