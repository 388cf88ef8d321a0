"""Batched conversions between the image's, the world's and a box's frames."""

import torch
from einops import rearrange
from torch import Tensor


def turned(vectors: Tensor, yaw: Tensor) -> Tensor:
    """``[..., 2 or 3]`` vectors, turned counter-clockwise about z by `yaw` ``[...]``."""
    x, y = vectors[..., 0], vectors[..., 1]
    cos, sin = yaw.cos(), yaw.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y, *vectors.unbind(-1)[2:]], dim=-1)


def pixel_rays(projection: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The eye ``[B, 1, 1, 3]``, and each pixel's step per unit of depth ``[B, H, W, 3]``."""
    inverse = torch.linalg.inv_ex(projection[..., :3].double()).inverse
    eye = rearrange(-inverse @ projection[..., 3:].double(), "b xyz 1 -> b 1 1 xyz")
    per_u, per_v, per_w = rearrange(inverse.float(), "b xyz uvw -> uvw b 1 1 xyz")
    v, u = (torch.arange(n, device=projection.device) for n in size)
    return eye.float(), per_u * u[:, None] + (per_v * v[:, None, None] + per_w)
