"""The volume that convex polyhedra share, by clipping their faces in plain PyTorch.

It is far slower than `oriented_box_iou`. It serves as that op's reference, and for solids with
eight corners that are not boxes. Corners are in the order of `convert.oriented_to_corners`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

Plane = Sequence[float]  # (a, b, c, d), for the function a·x + b·y + c·z + d

# Each is counter-clockwise from outside, if the corners are right-handed.
FACES = (0, 3, 2, 1), (4, 5, 6, 7), (0, 1, 5, 4), (2, 3, 7, 6), (0, 4, 7, 3), (1, 2, 6, 5)
# With corners 0 and 6, each of these edges makes one of six tetrahedra that fill the solid.
_RING = (1, 2), (2, 3), (3, 7), (7, 4), (4, 5), (5, 1)


def faces_of(corners: Tensor) -> Tensor:
    """Returns ``[..., 6, 4, 3]``."""
    return torch.stack([corners[..., i, :] for face in FACES for i in face], -2).unflatten(
        -2, (6, 4)
    )


def fitted_box(corners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the centre, size and rotation of the box that has each solid's mean edges."""
    lower, upper = (corners - corners[..., :1, :]).split(4, dim=-2)
    a, b, c, d = (lower + upper).unbind(-2)
    edges = torch.stack([b - a + c - d, d - a + c - b, (upper - lower).sum(-2)], dim=-2) / 4
    order = edges.norm(dim=-1).argsort(dim=-1, descending=True)[..., None]
    longest, middle, _ = edges.take_along_dim(order, dim=-2).unbind(-2)
    tiny = torch.finfo(corners.dtype).tiny  # keeps an edge of length 0 from giving NaN
    first = F.normalize(longest, dim=-1, eps=tiny)
    third = F.normalize(torch.linalg.cross(first, middle), dim=-1, eps=tiny)
    axes = torch.stack([first, torch.linalg.cross(third, first), third], dim=-2)
    axes = axes.take_along_dim(order.argsort(dim=-2), dim=-2)
    lengths = (axes * edges).sum(-1)
    axes = axes.where(lengths[..., None] >= 0, -axes)
    return corners.mean(-2), lengths.abs(), axes.mT


def _at(points: Tensor, plane: Plane) -> Tensor:
    x, y, z = points.unbind(-1)
    return plane[0] * x + plane[1] * y + plane[2] * z + plane[3]


def _clipped(polygons: Tensor, plane: Plane) -> Tensor:
    """Keeps the parts of polygons ``[..., K, 3]`` where the plane's function is not negative.

    The result has K + 2 vertices, of which those to spare repeat the first.
    """
    here, following = _at(polygons, plane), polygons.roll(-1, dims=-2)
    there = here.roll(-1, dims=-1)
    crosses = (here >= 0) != (there >= 0)
    share = here / (here - there).where(crosses, 1)
    points = torch.stack([polygons, polygons.lerp(following, share[..., None])], -2).flatten(-3, -2)
    belongs = torch.stack([here >= 0, crosses], dim=-1).flatten(-2)
    # No two keys are equal, because a stable sort cannot be exported to ONNX.
    keys = torch.arange(points.shape[-2], device=points.device) - points.shape[-2] * belongs.long()
    order = keys.argsort(dim=-1)[..., : polygons.shape[-2] + 2]
    order = order.where(belongs.gather(-1, order), order[..., :1])
    return points.gather(-2, order[..., None].expand(*order.shape, 3))


def _integral(polygons: Tensor, plane: Plane) -> Tensor:
    """Returns the integral of the plane's function times dy dz, over all polygons of a solid."""
    _, y, z = (polygons - polygons[..., :1, :]).unbind(-1)
    values = _at(polygons, plane)
    areas = (y * z.roll(-1, dims=-1) - z * y.roll(-1, dims=-1)) / 2
    return (areas * (values[..., :1] + values + values.roll(-1, dims=-1)) / 3).sum((-2, -1))


def volume(corners: Tensor) -> Tensor:
    return _integral(faces_of(corners - corners[..., :1, :]), (1, 0, 0, 0)).abs()


def _volume_within(corners: Tensor, sides: Sequence[Plane], back: Plane, front: Plane) -> Tensor:
    """Returns a solid's volume within a prism along x, between the zeros of `back` and `front`.

    By the divergence theorem, that is the integral of the length of the prism behind each point of
    the solid's faces. The functions `back` and `front` must grow as x does.
    """
    faces = faces_of(corners)
    for side in sides:
        faces = _clipped(faces, side)
    return (_integral(_clipped(faces, back), back) - _integral(_clipped(faces, front), front)).abs()


def volume_in_cube(corners: Tensor) -> Tensor:
    """Returns the volume of each solid ``[..., 8, 3]`` that lies within [-1, 1]³."""
    sides = (0, 1, 0, 1), (0, -1, 0, 1), (0, 0, 1, 1), (0, 0, -1, 1)
    return _volume_within(corners, sides, (1, 0, 0, 1), (1, 0, 0, -1))


def shared_volume(a: Tensor, b: Tensor) -> Tensor:
    """Returns the volume that pairs of convex solids ``[..., 8, 3]`` with flat faces share."""
    total, sides = torch.zeros_like(a[..., 0, 0]), [(0, 1, 0, 0), (0, 0, 1, 0), (0, -1, -1, 1)]
    a, b = a - b[..., :1, :], b - b[..., :1, :]
    for edge in _RING:  # In a tetrahedron's own coordinates, it is x, y, z >= 0, x + y + z <= 1.
        axes = b[..., [6, *edge], :]
        part = _volume_within(a @ axes.inverse(), sides, (1, 0, 0, 0), (1, 1, 1, -1))
        total = total + part * axes.det().abs()
    return total
