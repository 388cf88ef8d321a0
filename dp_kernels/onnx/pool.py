"""Lift-Splat-Shoot's view transform, without a matrix inverse, which ONNX lacks."""

import math

import torch
from torch import Tensor

from dp_kernels.checks import widened


def frustum_cells(
    projection: Tensor,
    depths: Tensor,
    height: int,
    width: int,
    metric: list[float],
    shape: list[int],
) -> Tensor:
    """Follows csrc/pool/cells.h step by step, so that a point on a cell's face rounds alike."""
    rows = projection[..., :3]
    shift = projection[..., 3, None, None]
    cofactors = torch.linalg.cross(rows.roll(-1, dims=2), rows.roll(-2, dims=2))
    determinant = (rows[:, :, :1] * cofactors[:, :, :1]).sum(-1, keepdim=True)
    a, b, c = cofactors[:, :, :, None].unbind(2)
    shift_u, shift_v, shift_w = shift.unbind(2)
    lower, step = projection.new_tensor(metric).view(2, 3)
    w = depths[:, None]
    origin = c * (w - shift_w) - a * shift_u - b * shift_v - lower * determinant  # [B, N, D, 3]
    parts = torch.stack(torch.broadcast_tensors(origin, a * w, b * w, step * determinant))
    origin, per_u, per_v, unit = parts.movedim(-1, 1)[..., None, None]
    v = torch.arange(height, device=depths.device).double()
    u = torch.arange(width, device=depths.device).double()
    x, y, z = ((origin + per_v * v[:, None] + per_u * u) / unit).floor()
    nx, ny, nz = shape
    is_inside = (x >= 0) & (x < nx) & (y >= 0) & (y < ny) & (z >= 0) & (z < nz)
    return torch.where(is_inside, (z * ny + y) * nx + x, -1).int()


def bev_pool(
    features: Tensor, depth: Tensor, cells: Tensor, shape: list[int], deterministic: bool
) -> Tensor:
    """Sums each cell's points with ONNX's ScatterElements.

    The reference's `index_add` would become ScatterND, which ONNX Runtime runs on several threads
    that may add to one cell at once.
    """
    exact = widened(features.dtype)
    count = math.prod(shape)
    products = (
        features.to(exact).transpose(1, 2)[:, :, :, None] * depth.to(exact)[:, None]
    ).flatten(2)
    cells = cells.long().flatten(1)[:, None]
    targets = cells.where((cells >= 0) & (cells < count), count)  # a spare cell takes the rest
    sums = products.new_zeros(*products.shape[:2], count + 1)
    sums = sums.scatter_add(2, targets.expand_as(products), products)
    nx, ny, nz = shape
    return sums[..., :count].unflatten(2, (nz, ny, nx)).to(features.dtype)
