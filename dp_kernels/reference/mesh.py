"""Meshes by intersecting every pixel's ray with every triangle (Möller and Trumbore, 1997)."""

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn import functional as F

from dp_kernels.checks import widened
from dp_kernels.structures import MeshRaster


def rasterize_meshes(
    vertices: Tensor, faces: Tensor, projection: Tensor, size: tuple[int, int]
) -> MeshRaster:
    views = len(projection)
    dtype = widened(vertices.dtype)
    count = vertices.shape[-2]
    v, u = torch.meshgrid(*(torch.arange(n, device=faces.device) for n in size), indexing="ij")
    pixels = torch.stack([u, v, torch.ones_like(u)], dim=-1).to(dtype)
    vertices = F.pad(vertices.to(dtype), (0, 0, 0, 1), value=torch.nan).expand(views, -1, -1)
    faces = faces.long().expand(views, -1, -1)
    faces = faces.where((faces >= 0) & (faces < count), count)

    depth = pixels.new_zeros(views, *size, dtype=torch.float32)
    face = pixels.new_zeros(views, *size, dtype=torch.int64)
    for b, matrix in enumerate(projection.to(dtype)):
        inverse = torch.linalg.inv(matrix[:, :3])
        eye = -inverse @ matrix[:, 3]
        rays = pixels @ inverse.T
        first, second, third = vertices[b, faces[b]].unbind(1)
        one = second - first
        two = third - first
        offset = eye - first
        normal = cross(two, one)
        facing = rays @ normal.T  # [H, W, F]
        s = rays @ cross(two, offset).T / facing
        t = rays @ cross(offset, one).T / facing
        w = -(offset * normal).sum(dim=-1) / facing
        w = w.float().where((s >= 0) & (t >= 0) & (s + t <= 1) & (w > 0), torch.inf)
        depth[b], face[b] = F.pad(w, (1, 0), value=torch.inf).min(dim=-1)  # index 0 is a miss
    return MeshRaster(face > 0, depth.where(face > 0, 0), face - 1)
