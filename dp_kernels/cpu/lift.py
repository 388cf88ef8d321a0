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
_from_voxels = compiled_op("_from_voxels")
_from_voxels_backward = compiled_op("_from_voxels_backward")
_to_bev = compiled_op("_to_bev")
_to_bev_backward = compiled_op("_to_bev_backward")


def _padded(tensor: Tensor, axes: int) -> Tensor:
    """Returns the tensor contiguous and widened, its last `axes` padded to multiples of `PAD`."""
    shape = *tensor.shape[:-axes], *(size + -size % PAD for size in tensor.shape[-axes:])
    if shape == tensor.shape:
        return tensor.contiguous().to(widened(tensor.dtype))
    padded = tensor.new_zeros(shape, dtype=widened(tensor.dtype))
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _image_gradient(padded: Tensor, image: Tensor | None, features: Tensor) -> Tensor:
    """Returns a pass's gradient in the shape and dtype of `image`, or an empty one for None."""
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
    """Returns the passes' last arguments, with a camera axis, and no bins in place of no depth."""
    depth = features[..., :0, :, :] if depth is None else depth
    if features.dim() == 4:
        features = features[:, None]
        depth = depth[:, None]
        projection = projection[:, None]
    features = _padded(features.movedim(2, -1), 1)
    depth = depth.movedim(2, -1).to(widened(depth.dtype))
    numbers = [*metric, shape[0], spacing, float(mean)]
    return features, depth, projection.double().contiguous(), numbers


def _cells(voxels: Tensor) -> Tensor:
    """Returns voxels ``[B, C, Z, Y, X]`` as ``[B, Z, Y·X, C]``."""
    return voxels.movedim(1, -1).flatten(2, 3)


def _level(bev: Tensor) -> Tensor:
    """Returns ``[B, C, Y, X]`` as a contiguous ``[B, 1, Y·X, C]``: a view, if channels-last."""
    return _cells(bev[:, :, None]).contiguous()


def frustum_to_voxel(
    features: Tensor, depth: Tensor | None, projection: Tensor, *geometry: Any
) -> Tensor:
    _, (nx, ny, nz), _, _ = geometry
    voxels = empty_channels_last(features, (len(features), features.shape[-3], nz, ny, nx))
    _to_voxel(_cells(voxels), *_frustum(features, depth, projection, *geometry))
    return voxels


def frustum_to_voxel_backward(
    grad: Tensor, features: Tensor, depth: Tensor | None, projection: Tensor, *geometry: Any
) -> tuple[Tensor, Tensor]:
    frustum = _frustum(features, depth, projection, *geometry)
    sums = [image.new_zeros(image.shape) for image in frustum[:2]]
    _to_voxel_backward(*sums, _cells(grad), *frustum)
    return _image_gradient(sums[0], features, features), _image_gradient(sums[1], depth, features)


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
    features: Tensor, depth: Tensor | None, projection: Tensor, weight: Tensor, *geometry: Any
) -> Tensor:
    _, (nx, ny, nz), _, _ = geometry
    bev = empty_channels_last(features, (len(features), len(weight), ny, nx))
    levels = _padded(weight_by_level(weight, features.shape[-3], nz), 2)
    _to_bev(_level(bev), levels, VECTOR_BYTES, *_frustum(features, depth, projection, *geometry))
    return bev


def frustum_to_bev_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    weight: Tensor,
    *geometry: Any,
) -> tuple[Tensor, ...]:
    frustum = _frustum(features, depth, projection, *geometry)
    channels = features.shape[-3]
    _, (_, _, nz), _, _ = geometry
    transposed = _padded(weight_by_level(weight, channels, nz).mT, 2)
    sums = [image.new_zeros(image.shape) for image in frustum[:2]]
    grad_levels = transposed.new_zeros(transposed.mT.shape)
    _to_bev_backward(*sums, grad_levels, _level(grad), transposed, VECTOR_BYTES, *frustum)
    grad_features = _image_gradient(sums[0], features, features)
    grad_depth = _image_gradient(sums[1], depth, features)
    return grad_features, grad_depth, weight_from_levels(grad_levels, weight, channels)
