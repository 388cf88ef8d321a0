"""Batched projective geometry. A `projection` is ``[B, 3, 4]``, as `Camera.projection` gives."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from diffpillars.images import Size
from diffpillars.runtime.constants import constant
from dp_kernels.convert import to_corners

EDGES = (  # a box's 12 edges, as pairs of the corners that `to_corners` gives
    *((i + top, (i + 1) % 4 + top) for i in range(4) for top in (0, 4)),
    *((i, i + 4) for i in range(4)),
)
NEAR = 0.01  # the near plane: points that are closer to a camera are not seen
# In pixels: the focal length of most KITTI frames, and a range that holds those of all the others.
KITTI_FOCAL = 721.54
KITTI_FOCALS = (700, 725)


def rotate_z(vectors: Tensor, yaw: Tensor) -> Tensor:
    """Vectors ``[..., 2 or 3]``, rotated counter-clockwise about z by `yaw` ``[...]``."""
    x = vectors[..., 0]
    y = vectors[..., 1]
    cos = yaw.cos()
    sin = yaw.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y, *vectors.unbind(-1)[2:]], dim=-1)


def wrapped(angles: Tensor) -> Tensor:
    """The same directions, from -π to π."""
    return (angles + torch.pi).remainder(2 * torch.pi) - torch.pi


def pixel_rays(projection: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The camera's position ``[B, 1, 1, 3]``, and each pixel's ray to depth 1 ``[B, H, W, 3]``."""
    inverse, eye = _inverted(projection)
    eye = rearrange(eye, "b xyz 1 -> b 1 1 xyz")
    per_u, per_v, per_w = rearrange(inverse.float(), "b xyz uvw -> uvw b 1 1 xyz")
    height, width = size
    v = torch.arange(height, device=projection.device)
    u = torch.arange(width, device=projection.device)
    return eye.float(), per_u * u[:, None] + (per_v * v[:, None, None] + per_w)


def _inverted(projection: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of the first three columns, and the camera's position ``[B, 3, 1]``, in float64.

    It uses cofactors, since a CUDA graph cannot capture every solver that `torch.linalg` may pick.
    """
    matrix, last = projection.double().split([3, 1], dim=-1)
    cofactors = torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(1, -2))
    inverse = (cofactors / (cofactors * matrix).sum(dim=-1, keepdim=True)).mT
    return inverse, -inverse @ last


def project_points(points: Tensor, projection: Tensor) -> Tensor:
    """World points ``[B, N, 3]`` as (u·w, v·w, w). Neither autocast nor TF32 rounds this."""
    matrix = projection.double()
    return (points.double() @ matrix[..., :3].mT + matrix[:, None, :, 3]).to(points.dtype)


def rays_through(pixels: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    """The camera's position ``[B, 1, 3]``, and the rays to depth 1 through pixels ``[B, N, 2]``."""
    inverse, eye = _inverted(projection)
    steps = pixels.double() @ inverse[..., :2].mT + inverse[:, None, :, 2]
    return eye.mT.to(pixels.dtype), steps.to(pixels.dtype)


def inverse_depth_at(z: Tensor | float, pixels: Tensor, projection: Tensor) -> Tensor:
    """``[B, N]``: 1 / the depth at which each ray comes down to `z`. It is negative if it rises."""
    eye, rays = rays_through(pixels, projection)
    return -rays[..., 2] / (eye[..., 2] - z).clamp(min=1e-3)


def intrinsics(projection: Tensor) -> tuple[Tensor, Tensor]:
    """The focal lengths and the principal point, each ``[B, 1, 2]`` as (u, v)."""
    rows = projection[:, None, :2, :3]
    forward = projection[:, None, 2:, :3]
    principal = (rows * forward).sum(dim=-1)
    return (rows - principal[..., None] * forward).norm(dim=-1).float(), principal.float()


def extrinsics(projection: Tensor) -> tuple[Tensor, Tensor]:
    """The camera's axes in the world, as rows ``[B, 3, 3]``, and its position ``[B, 1, 3]``."""
    rows, forward = projection[..., :3].double().split([2, 1], dim=-2)
    across = F.normalize(rows - (rows * forward).sum(dim=-1, keepdim=True) * forward, dim=-1)
    return torch.cat([across, forward], dim=-2), _inverted(projection)[1].mT


def visible_edges(boxes: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes' edges in pixels ``[B, N, 12, 2, 2]``, cut at `NEAR`, and which are visible."""
    corners = project_points(to_corners(boxes).flatten(1, 2), projection).unflatten(1, (-1, 8))
    ends = corners[:, :, constant(EDGES, boxes.device, torch.int64)]
    w = ends[..., 2:]
    others = ends.flip(-2)
    ends = ends.where(w >= NEAR, ends.lerp(others, (NEAR - w) / (others[..., 2:] - w)))
    return ends[..., :2] / ends[..., 2:], (w >= NEAR).any(dim=-2)[..., 0]


def project_boxes(boxes: Tensor, projection: Tensor, size: Size) -> Tensor:
    """``[B, N, 4]``: the 2D boxes around 3D boxes, clipped to an image of (height, width)."""
    ends, is_seen = visible_edges(boxes, projection)
    height, width = size
    last = constant((width - 1, height - 1), boxes.device, boxes.dtype)
    ends = ends.clamp(min=0).minimum(last)
    is_seen = is_seen[..., None, None]
    high = ends.where(is_seen, 0).amax(dim=(2, 3))
    low = ends.where(is_seen, last).amin(dim=(2, 3)).minimum(high)
    return torch.cat([low, high], dim=-1)
