"""PyTorch3D's `box3d_overlap`, which here has gradients."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels import oriented_box_iou, polyhedra
from dp_kernels.checks import Arguments, widened
from dp_kernels.convert import oriented_from_corners, oriented_to_corners

__all__ = ["box3d_overlap"]

PAIRS_AT_ONCE = 4096  # of solids that are not boxes


def box3d_overlap(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-4) -> tuple[Tensor, Tensor]:
    """Returns the shared volume and the IoU, each ``[N, M]``, of corners ``[N, 8, 3]``.

    As PyTorch3D does, it raises if a face is not flat within `eps` or half a face has an area below
    `eps`, and it accepts convex solids that are not boxes. Those take a far slower method.
    """
    check = Arguments("box3d_overlap")
    check.tensor("boxes1", boxes1, "N 8 3")
    check.tensor("boxes2", boxes2, "M 8 3")
    given, counts = torch.cat([boxes1, boxes2]), [len(boxes1), len(boxes2)]
    corners, dtype = given.double(), widened(given.dtype)
    boxes = oriented_from_corners(corners)
    is_box = _are_boxes(given.detach(), boxes.detach())
    _check_faces(corners.detach(), boxes.detach(), is_box, eps)

    iou = oriented_box_iou(*boxes.split(counts)).to(dtype)
    first, second = boxes[:, 3:6].prod(dim=1).to(dtype).split(counts)
    shared = (first[:, None] + second).mul_(iou).div_(1 + iou)
    if not is_box.all():
        rows, columns = (~(is_box[: counts[0], None] & is_box[counts[0] :])).nonzero().unbind(1)
        a, b = corners[rows], corners[counts[0] + columns]
        parts = map(polyhedra.shared_volume, a.split(PAIRS_AT_ONCE), b.split(PAIRS_AT_ONCE))
        volumes = torch.cat(list(parts))
        shared = shared.index_put((rows, columns), volumes.to(dtype))
        unions = polyhedra.volume(a) + polyhedra.volume(b) - volumes
        iou = iou.index_put((rows, columns), (volumes / unions).to(dtype))
    return shared, iou


def _are_boxes(corners: Tensor, boxes: Tensor) -> Tensor:
    """Whether each solid is its box, apart from the rounding of its corners."""
    difference = oriented_to_corners(boxes).sort(dim=1).values - corners.sort(dim=1).values
    rounding = 8 * max(torch.finfo(corners.dtype).eps, 1e-7) * corners.abs().amax(dim=(1, 2))
    return difference.abs().amax(dim=(1, 2)) <= rounding


def _check_faces(corners: Tensor, boxes: Tensor, is_box: Tensor, eps: float) -> None:
    """Users catch these two errors by PyTorch3D's words, so the messages include them."""
    smallest = (boxes[:, 3:6] * boxes[:, 3:6].roll(1, dims=1)).amin(dim=1)
    if not is_box.all():
        first, *others = polyhedra.faces_of(corners).unbind(dim=2)
        edges = [corner - first for corner in others]
        halves = torch.linalg.cross(edges[0], edges[1]), torch.linalg.cross(edges[1], edges[2])
        gaps = (F.normalize(halves[0], dim=-1) * edges[2]).sum(dim=-1).abs().amax(dim=1)
        if not (is_box | (gaps < eps)).all():
            raise ValueError(f"box3d_overlap: Plane vertices are not coplanar within eps={eps}")
        smallest = torch.cat(halves, dim=1).norm(dim=-1).amin(dim=1)
    if (smallest / 2 < eps).any():
        raise ValueError(f"box3d_overlap: Planes have zero areas, which means below eps={eps}")
