"""Chooses the lift's CUDA kernels, which are in csrc/lift. Signatures are in `dp_kernels.lift`."""

import math
from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.geometry import Geometry
from dp_kernels.cuda import availability
from dp_kernels.dispatch import Launcher
from dp_kernels.tuning.tables import chosen_kernel

LONGEST_AXIS = 2**22  # float32 holds positions along it to half a cell
PADDING = 64  # the kernels may pad the channels and the outputs by up to this many
PATCH_COLUMNS = 16  # of the cells that a thread block takes
PATCH_ROWS = 8
GROUP = 32  # the weight is cut into squares of this many channels and outputs


def _suits(
    name: str, features: Tensor, depth: Tensor | None, weight: Tensor, geometry: Geometry
) -> bool:
    """Whether the kernel is chosen, and its 32-bit indices reach everything that they must."""
    if not availability.is_available(features) or chosen_kernel(name, features) != "cuda":
        return False
    if not features.numel() or not weight.numel():
        return False
    channels, height, width = features.shape[-3:]
    nx, ny, nz = geometry.shape
    bins = 1
    span = 0
    if depth is not None:
        bins = depth.shape[-3]
        span = sum((depth.shape[axis] - 1) * depth.stride(axis) for axis in (-3, -2, -1))
    weights = nz * (channels + PADDING) * (len(weight) + PADDING)
    patches = len(features) * math.ceil(nx / PATCH_COLUMNS) * math.ceil(ny / PATCH_ROWS)
    counts = (
        span,
        height * width * max(bins, channels + PADDING),
        weights,
        patches * weights // GROUP**2,
    )
    return max(height, width, bins, nx, ny) <= LONGEST_AXIS and max(counts) < 2**31 - 1


def _taking_any_projection(kernel: Launcher, projection: Tensor, position: int) -> Launcher:
    """Wraps a kernel so that its projection, the argument at `position`, is contiguous float32."""
    if projection.dtype == torch.float32 and projection.is_contiguous():
        return kernel

    def launch(*args: Any) -> Any:
        converted = args[position].float().contiguous()
        return kernel(*args[:position], converted, *args[position + 1 :])

    return launch


def frustum_to_bev(
    features: Tensor, depth: Tensor | None, projection: Tensor, weight: Tensor, *geometry: Any
) -> Launcher | None:
    if not _suits("frustum_to_bev", features, depth, weight, Geometry(*geometry)):
        return None
    return _taking_any_projection(availability.launcher("frustum_to_bev"), projection, 2)


def frustum_to_bev_backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    weight: Tensor,
    *geometry: Any,
) -> Launcher | None:
    if torch.are_deterministic_algorithms_enabled():
        return None
    if not _suits("frustum_to_bev_backward", features, depth, weight, Geometry(*geometry)):
        return None
    return _taking_any_projection(availability.launcher("frustum_to_bev_backward"), projection, 3)
