"""Pads and allocates for the lift's C++ passes. Signatures are in `dp_kernels.lift`."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import widened

# As wide as torch's own kernels use, so that ATEN_CPU_CAPABILITY limits both.
VECTOR_BYTES = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
PAD = 16  # as in csrc/common/matmul.h

_ops = torch.ops.dp_kernels


def _padded(tensor: Tensor, axes: int) -> Tensor:
    """Contiguous and widened, with zeros to make the last `axes` sizes multiples of `PAD`."""
    shape = *tensor.shape[:-axes], *(size + -size % PAD for size in tensor.shape[-axes:])
    if shape == tensor.shape:
        return tensor.contiguous().to(widened(tensor.dtype))
    padded = tensor.new_zeros(shape, dtype=widened(tensor.dtype))
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _unpadded(padded: Tensor, like: Tensor) -> Tensor:
    return padded[tuple(map(slice, like.shape))].to(like.dtype).contiguous()


def _frustum(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> tuple[Tensor, Tensor, Tensor, list[float]]:
    tensors = _padded(features, 1), depth.to(widened(depth.dtype)), projection.double().contiguous()
    return *tensors, [*metric, shape[0], spacing]


def _level(bev: Tensor) -> Tensor:
    """``[B, Y, X, O]`` as ``[B, 1, cells, O]``."""
    return bev.flatten(1, 2)[:, None]


def frustum_to_voxel(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    voxels = features.new_empty(len(features), *shape[::-1], features.shape[3])
    frustum = _frustum(features, depth, projection, metric, shape, spacing)
    _ops._to_voxel(voxels.flatten(2, 3), *frustum)
    return voxels


def frustum_to_voxel_backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    frustum = _frustum(*inputs)
    grads = [t.new_zeros(t.shape) for t in frustum[:2]]
    _ops._to_voxel_backward(*grads, grad.flatten(2, 3), *frustum)
    return tuple(map(_unpadded, grads, inputs))


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    bev = voxels.new_empty(len(voxels), *voxels.shape[2:4], weight.shape[2])
    _ops._from_voxels(_level(bev), _padded(weight, 2), VECTOR_BYTES, voxels.flatten(2, 3))
    return bev


def bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    transposed, grad_voxels = _padded(weight.mT, 2), voxels.new_empty(voxels.shape)
    grad_weight = transposed.new_empty(transposed.mT.shape)
    given = _level(grad.contiguous()), transposed, VECTOR_BYTES, voxels.flatten(2, 3)
    _ops._from_voxels_backward(grad_voxels.flatten(2, 3), grad_weight, *given)
    return grad_voxels, _unpadded(grad_weight, weight)


def frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    bev = features.new_empty(len(features), shape[1], shape[0], weight.shape[2])
    frustum = _frustum(features, depth, projection, metric, shape, spacing)
    _ops._to_bev(_level(bev), _padded(weight, 2), VECTOR_BYTES, *frustum)
    return bev


def frustum_to_bev_backward(
    grad: Tensor, features: Tensor, depth: Tensor, projection: Tensor, weight: Tensor, *grid: Any
) -> tuple[Tensor, ...]:
    frustum, transposed = _frustum(features, depth, projection, *grid), _padded(weight.mT, 2)
    grads = [t.new_zeros(t.shape) for t in (*frustum[:2], transposed.mT)]
    _ops._to_bev_backward(*grads, _level(grad.contiguous()), transposed, VECTOR_BYTES, *frustum)
    return tuple(map(_unpadded, grads, (features, depth, weight)))
