"""PyTorch3D's `box3d_overlap`, which here has gradients."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels import oriented_box_iou, polyhedra
from dp_kernels.checks import Arguments, widened
from dp_kernels.convert import oriented_from_matrix, oriented_to_corners

__all__ = ["box3d_overlap"]

PAIRS_AT_ONCE = 4096  # of solids that are not boxes
ORDER = (
    "the corners must be in PyTorch3D's order, in which 0 to 3 go round one face, and 4 to 7 "
    "follow them on the opposite one"
)


def box3d_overlap(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-4) -> tuple[Tensor, Tensor]:
    """Returns the shared volume and the IoU, each ``[N, M]``, of corners ``[N, 8, 3]``.

    As PyTorch3D does, it raises if a face is not flat within `eps` or half a face has an area below
    `eps`, and it accepts convex solids that are not boxes. Those take a far slower method.
    Corners within 2·`eps` of a box's, and within 0.1% of its shortest side, count as that box.
    It also raises for corners that are in another order than PyTorch3D's.
    """
    check = Arguments("box3d_overlap")
    check.tensor("boxes1", boxes1, "N 8 3")
    check.tensor("boxes2", boxes2, "M 8 3")
    given, counts = torch.cat([boxes1, boxes2]), [len(boxes1), len(boxes2)]
    corners, dtype = given.double(), widened(given.dtype)
    boxes = oriented_from_matrix(*polyhedra.fitted_box(corners))
    is_box = _are_boxes(corners.detach(), boxes.detach(), eps)
    _check_faces(corners.detach(), boxes.detach(), is_box, eps)

    iou = oriented_box_iou(*boxes.split(counts)).to(dtype)
    first, second = boxes[:, 3:6].prod(dim=1).to(dtype).split(counts)
    shared = (first[:, None] + second).mul_(iou).div_(1 + iou)
    if not is_box.all():
        rows, columns = _other_pairs(corners.detach(), boxes.detach(), is_box, counts[0])
        chunks = zip(rows.split(PAIRS_AT_ONCE), columns.split(PAIRS_AT_ONCE), strict=True)
        parts = [polyhedra.shared_volume(corners[i], corners[counts[0] + j]) for i, j in chunks]
        own = polyhedra.volume(corners)
        a, b = own[rows], own[counts[0] + columns]
        volumes = torch.cat(parts).minimum(a.minimum(b))
        shared = shared.index_put((rows, columns), volumes.to(dtype))
        iou = iou.index_put((rows, columns), (volumes / (a + b - volumes)).to(dtype))
    return shared, iou


def _are_boxes(corners: Tensor, boxes: Tensor, eps: float) -> Tensor:
    """Whether each solid is its box, apart from the rounding of its corners."""
    difference = oriented_to_corners(boxes).sort(dim=1).values - corners.sort(dim=1).values
    in_float32 = 1e-6 * corners.abs().amax(dim=(1, 2))
    in_decimals = (1e-3 * boxes[:, 3:6].amin(dim=1)).clamp(max=2 * eps)
    return difference.abs().amax(dim=(1, 2)) <= in_float32.maximum(in_decimals)


def _other_pairs(corners: Tensor, boxes: Tensor, is_box: Tensor, count: int) -> tuple[Tensor, ...]:
    """Returns the near pairs that are not two boxes. The first `count` solids are the rows."""
    centers = boxes[:, :3]
    radii = (corners - centers[:, None]).norm(dim=2).amax(dim=1)
    radii = radii.maximum(boxes[:, 3:6].norm(dim=1) / 2)
    distances = (centers[:count, None] - centers[count:]).norm(dim=2)
    is_near = distances <= radii[:count, None] + radii[count:]
    return (is_near & ~(is_box[:count, None] & is_box[count:])).nonzero().unbind(dim=1)


def _check_faces(corners: Tensor, boxes: Tensor, is_box: Tensor, eps: float) -> None:
    """Users catch two of these errors by PyTorch3D's words, so the messages include them."""
    smallest = (boxes[:, 3:6] * boxes[:, 3:6].roll(1, dims=1)).amin(dim=1)
    if not is_box.all():
        first, *others = polyhedra.faces_of(corners).unbind(dim=2)
        edges = [corner - first for corner in others]
        halves = torch.linalg.cross(edges[0], edges[1]), torch.linalg.cross(edges[1], edges[2])
        normals = F.normalize(halves[0], dim=-1)
        gaps = (normals * edges[2]).sum(dim=-1).abs().amax(dim=1)
        if not (is_box | (gaps < eps)).all():
            raise ValueError(
                f"box3d_overlap: Plane vertices are not coplanar within eps={eps}; {ORDER}"
            )
        is_folded = ((normals * halves[1]).sum(dim=-1) < -eps).any(dim=1)
        if (~is_box & is_folded).any():
            raise ValueError(f"box3d_overlap: a face is not convex; {ORDER}")
        smallest = torch.cat(halves, dim=1).norm(dim=-1).amin(dim=1)
    if (smallest / 2 < eps).any():
        raise ValueError(f"box3d_overlap: Planes have zero areas, which means below eps={eps}")
