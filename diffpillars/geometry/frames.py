"""Batched conversions between the image's, the world's and a box's frames."""

import torch
from einops import rearrange
from torch import Tensor

from diffpillars.devices import constant
from dp_kernels.convert import to_corners

EDGES = (  # of a box, between the corners of `to_corners`
    *((i + top, (i + 1) % 4 + top) for i in range(4) for top in (0, 4)),
    *((i, i + 4) for i in range(4)),
)
NEAR = 0.01  # what is nearer to a camera than this is not seen


def turned(vectors: Tensor, yaw: Tensor) -> Tensor:
    """``[..., 2 or 3]`` vectors, turned counter-clockwise about z by `yaw` ``[...]``."""
    x, y = vectors[..., 0], vectors[..., 1]
    cos, sin = yaw.cos(), yaw.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y, *vectors.unbind(-1)[2:]], dim=-1)


def pixel_rays(projection: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The eye ``[B, 1, 1, 3]``, and each pixel's step per unit of depth ``[B, H, W, 3]``."""
    inverse, eye = _inverted(projection)
    eye = rearrange(eye, "b xyz 1 -> b 1 1 xyz")
    per_u, per_v, per_w = rearrange(inverse.float(), "b xyz uvw -> uvw b 1 1 xyz")
    v, u = (torch.arange(n, device=projection.device) for n in size)
    return eye.float(), per_u * u[:, None] + (per_v * v[:, None, None] + per_w)


def _inverted(projection: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of the first three columns, and the eye as a column, in float64.

    It is by cofactors, since a CUDA graph cannot capture every solver that `torch.linalg` may pick.
    """
    matrix, last = projection.double().split([3, 1], dim=-1)
    cofactors = torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(1, -2))
    inverse = (cofactors / (cofactors * matrix).sum(dim=-1, keepdim=True)).mT
    return inverse, -inverse @ last


def projected(points: Tensor, projection: Tensor) -> Tensor:
    """World points ``[B, N, 3]`` as (u·w, v·w, w). Neither autocast nor TF32 rounds this."""
    matrix = projection.double()
    return (points.double() @ matrix[..., :3].mT + matrix[:, None, :, 3]).to(points.dtype)


def rays_through(pixels: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    """The eye ``[B, 1, 3]``, and the step per unit of depth through each (u, v) ``[B, N, 2]``."""
    inverse, eye = _inverted(projection)
    steps = pixels.double() @ inverse[..., :2].mT + inverse[:, None, :, 2]
    return eye.mT.to(pixels.dtype), steps.to(pixels.dtype)


def lens(projection: Tensor) -> tuple[Tensor, Tensor]:
    """The focal lengths and the principal point, each ``[B, 1, 2]`` as (u, v)."""
    rows, forward = projection[:, None, :2, :3], projection[:, None, 2:, :3]
    principal = (rows * forward).sum(dim=-1)
    return (rows - principal[..., None] * forward).norm(dim=-1).float(), principal.float()


def visible_edges(boxes: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    """The ends ``[B, N, 12, 2, 2]`` of each edge's part before the camera, and which have one."""
    corners = projected(to_corners(boxes).flatten(1, 2), projection).unflatten(1, (-1, 8))
    ends = corners[:, :, constant(EDGES, boxes.device, torch.int64)]
    w, others = ends[..., 2:], ends.flip(-2)
    ends = ends.where(w >= NEAR, ends.lerp(others, (NEAR - w) / (others[..., 2:] - w)))
    return ends[..., :2] / ends[..., 2:], (w >= NEAR).any(dim=-2)[..., 0]


def outlines(boxes: Tensor, projection: Tensor, size: tuple[int, int]) -> Tensor:
    """``[B, N, 4]``: left, top, right and bottom of boxes, cut to an image of (height, width)."""
    ends, is_seen = visible_edges(boxes, projection)
    last = constant((size[1] - 1, size[0] - 1), boxes.device, boxes.dtype)
    ends, is_seen = ends.clamp(min=0).minimum(last), is_seen[..., None, None]
    high = ends.where(is_seen, 0).amax(dim=(2, 3))
    return torch.cat([ends.where(is_seen, last).amin(dim=(2, 3)).minimum(high), high], dim=-1)
