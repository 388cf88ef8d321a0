"""Lift-Splat-Shoot's view transform: unproject each point, form its product, and add it up."""

import math

import torch
from torch import Tensor

from dp_kernels.checks import widened
from dp_kernels.structures import VoxelGrid


def frustum_cells(
    projection: Tensor, depths: Tensor, size: tuple[int, int], grid: VoxelGrid
) -> Tensor:
    camera = projection.double()
    height, width = size
    rows = torch.arange(height).to(camera)
    columns = torch.arange(width).to(camera)
    w, v, u = torch.meshgrid(depths.double(), rows, columns, indexing="ij")
    targets = torch.stack([u * w, v * w, w]).flatten(1) - camera[..., 3:]
    points = torch.linalg.inv_ex(camera[..., :3]).inverse @ targets
    x, y, z = (((points[:, :, i] - grid.lower[i]) / grid.cell_size[i]).floor() for i in range(3))
    nx, ny, nz = grid.shape
    is_inside = (x >= 0) & (x < nx) & (y >= 0) & (y < ny) & (z >= 0) & (z < nz)
    cells = torch.where(is_inside, (z * ny + y) * nx + x, -1)
    return cells.int().view(*camera.shape[:2], *w.shape)


def bev_pool(features: Tensor, depth: Tensor, cells: Tensor, grid: VoxelGrid) -> Tensor:
    batch = len(features)
    channels = features.shape[2]
    count = math.prod(grid.shape)
    exact = widened(features.dtype)
    products = depth.to(exact)[..., None] * features.to(exact).movedim(2, -1)[:, :, None]
    # Each sample has a spare row, which takes the points outside the grid.
    cells = cells.long().flatten(1)
    rows = torch.where((cells >= 0) & (cells < count), cells, count)
    rows = rows + (count + 1) * torch.arange(batch, device=cells.device)[:, None]
    sums = products.new_zeros(batch * (count + 1), channels)
    sums = sums.index_add(0, rows.flatten(), products.flatten(0, 4))
    sums = sums.view(batch, count + 1, channels)
    nx, ny, nz = grid.shape
    return sums[:, :count].unflatten(1, (nz, ny, nx)).movedim(-1, 1).to(features.dtype)
