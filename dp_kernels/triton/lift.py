"""Launches the lift's GPU kernels. Signatures are in `dp_kernels.lift`."""

import warnings
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from dp_kernels.triton import lift_kernels as kernels

# These sizes are not tuned. One stage keeps the gathered tiles out of shared memory.
CELLS, WIDTH, WEIGHT_SHARES = 64, 64, 64
LAUNCH = {"CELLS": CELLS, "WIDTH": WIDTH, "num_warps": 8, "num_stages": 1}

Source = tuple[Any, ...]


def _frustum(
    features: Tensor, depth: Tensor, projection: Tensor, metric: list[float], nx: int
) -> Source:
    tensors = features.contiguous(), depth.contiguous(), projection.float().contiguous()
    return *tensors, *depth.shape[1:], nx, *metric


def _atomic_buffers(op: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    if torch.are_deterministic_algorithms_enabled():
        message = f"{op}: the GPU backward adds atomically, so it is not deterministic"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    return tuple(t.new_zeros(t.shape, dtype=torch.float32) for t in inputs)


def _per_level(batch: int, sizes: tuple[int, ...]) -> tuple[int, int, int]:
    levels, cells, channels, _ = sizes
    return batch * cdiv(cells, CELLS), levels, cdiv(channels, WIDTH)


def _collapse(source: Source, weight: Tensor, plane: tuple[int, ...], spacing: int) -> Tensor:
    (batch, ny, nx), (levels, channels, outputs) = plane, weight.shape
    bev, sizes = weight.new_empty(*plane, outputs), (levels, ny * nx, channels, outputs)
    kernels.collapse_fwd[batch * cdiv(ny * nx, CELLS), cdiv(outputs, WIDTH)](
        bev, weight.contiguous(), source, sizes, len(source) > 1, spacing, **LAUNCH
    )
    return bev


def _collapse_backward(
    grads: tuple[Tensor, ...], grad: Tensor, source: Source, weight: Tensor, spacing: int
) -> Tensor:
    """Fills `grads`, and returns the weight's gradient."""
    (batch, ny, nx, outputs), (levels, channels, _) = grad.shape, weight.shape
    grad, sizes, fused = grad.contiguous(), (levels, ny * nx, channels, outputs), len(source) > 1
    tiles, _, blocks = grid = _per_level(batch, sizes)
    kernels.collapse_bwd_input[grid](
        grads, grad, weight.contiguous(), source, sizes, fused, spacing, **LAUNCH
    )
    partials = weight.new_empty(min(tiles, WEIGHT_SHARES), *weight.shape, dtype=torch.float32)
    kernels.collapse_bwd_weight[len(partials), levels, blocks * cdiv(outputs, WIDTH)](
        partials, grad, source, sizes, tiles, fused, spacing, **LAUNCH
    )
    return partials.sum(dim=0).to(weight.dtype)


def frustum_to_voxel(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    (nx, ny, nz), (batch, _, _, channels) = shape, features.shape
    voxels, sizes = features.new_empty(batch, nz, ny, nx, channels), (nz, ny * nx, channels, 0)
    frustum = _frustum(features, depth, projection, metric, nx)
    kernels.sample_fwd[_per_level(batch, sizes)](voxels, frustum, sizes, spacing, **LAUNCH)
    return voxels


def frustum_to_voxel_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> tuple[Tensor, ...]:
    grads = _atomic_buffers("frustum_to_voxel", features, depth)
    frustum = _frustum(features, depth, projection, metric, shape[0])
    sizes = shape[2], shape[1] * shape[0], features.shape[3], 0
    kernels.sample_bwd[_per_level(len(grad), sizes)](
        *grads, grad.contiguous(), frustum, sizes, spacing, **LAUNCH
    )
    return tuple(t.to(grad.dtype) for t in grads)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    return _collapse((voxels.contiguous(),), weight, (len(voxels), *voxels.shape[2:4]), 0)


def bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad_voxels = voxels.new_empty(voxels.shape)
    return grad_voxels, _collapse_backward((grad_voxels,), grad, (voxels.contiguous(),), weight, 0)


def frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    frustum = _frustum(features, depth, projection, metric, shape[0])
    return _collapse(frustum, weight, (len(features), shape[1], shape[0]), spacing)


def frustum_to_bev_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> tuple[Tensor, ...]:
    grads = _atomic_buffers("frustum_to_bev", features, depth)
    frustum = _frustum(features, depth, projection, metric, shape[0])
    grad_weight = _collapse_backward(grads, grad, frustum, weight, spacing)
    return *(t.to(grad.dtype) for t in grads), grad_weight
