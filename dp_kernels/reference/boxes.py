"""Overlaps by Sutherland-Hodgman clipping and the shoelace formula.

The exported NMS calls the IoU within a `torch.while_loop`, whose body cannot make a tensor from a
list. So the IoU makes none.
"""

import torch
from torch import Tensor

from dp_kernels.reference.angles import cos_and_sin


def _corners(boxes: Tensor) -> Tensor:
    """Returns the footprints' corners ``[..., 4, 2]``, counter-clockwise in each box's frame."""
    x, y = (boxes[..., 3:5] / 2).unbind(-1)
    return torch.stack([x, y, -x, y, -x, -y, x, -y], dim=-1).unflatten(-1, (4, 2))


def _rotated(points: Tensor, angle: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    cos, sin = cos_and_sin(angle[..., None])
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def _clipped(polygon: Tensor, axis: int, limit: Tensor) -> Tensor:
    """Clips a polygon ``[..., K, 2]`` to |coordinate| <= limit, and returns ``[..., 3 K, 2]``.

    Every edge gains its two crossings of the limits. The vertices outside are then moved onto the
    limit, where they enclose no area.
    """
    edge = polygon.roll(-1, dims=-2) - polygon
    start, run = polygon[..., axis, None], edge[..., axis, None]
    limits = torch.stack([-limit, limit], dim=-1)[..., None, :]
    crossings = ((limits - start) / run.where(run != 0, 1)).clamp(0, 1).sort(-1).values
    steps = torch.nn.functional.pad(crossings, (1, 0))
    points = (polygon[..., None, :] + steps[..., None] * edge[..., None, :]).flatten(-3, -2)
    coordinates = list(points.unbind(-1))
    coordinates[axis] = coordinates[axis].clamp(-limit[..., None], limit[..., None])
    return torch.stack(coordinates, dim=-1)


def _corners_in(frame: Tensor, boxes: Tensor) -> Tensor:
    center = _rotated((boxes[..., :2] - frame[..., :2])[..., None, :], -frame[..., 6])
    return center + _rotated(_corners(boxes), boxes[..., 6] - frame[..., 6])


def _area(polygon: Tensor) -> Tensor:
    x, y = (polygon - polygon[..., :1, :]).unbind(-1)
    return ((x * y.roll(-1, dims=-1) - y * x.roll(-1, dims=-1)).sum(-1) / 2).clamp(min=0)


def _hull_area(points: Tensor) -> Tensor:
    """Returns the area of the convex hull of points ``[..., K, 2]``.

    It sums the vertical strips between the points. Within a strip, the hull's top and bottom are
    the highest and the lowest of the segments that join two points across it.
    """
    x, y = points.unbind(-1)
    order = x.argsort(dim=-1)
    x, y = x.gather(-1, order), y.gather(-1, order)
    areas = []
    for k in range(1, x.shape[-1]):
        x0, y0, x1, y1 = x[..., :k, None], y[..., :k, None], x[..., None, k:], y[..., None, k:]
        middle = (x[..., k - 1] + x[..., k])[..., None, None] / 2
        chords = y0 + (y1 - y0) * (middle - x0) / (x1 - x0).where(x1 != x0, 1)
        areas.append((x[..., k] - x[..., k - 1]) * (chords.amax((-2, -1)) - chords.amin((-2, -1))))
    return torch.stack(areas).sum(0)


class _Pairs:
    """The IoU of pairs of boxes, and the terms of GIoU and DIoU, in the frame of `a`.

    A pair that includes an empty box is not `valid`, and is computed on unit boxes instead.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        a, b = torch.broadcast_tensors(a, b)
        finite = a.isfinite().all(-1) & b.isfinite().all(-1)
        self.valid = finite & (a[..., 3:6] > 0).all(-1) & (b[..., 3:6] > 0).all(-1)
        a, b = a.where(self.valid[..., None], 1), b.where(self.valid[..., None], 1)
        self.offset = b[..., :3] - a[..., :3]
        polygon = _corners_in(a, b)
        self.corners = torch.cat([_corners(a), polygon], dim=-2)
        for axis in (0, 1):
            polygon = _clipped(polygon, axis, a[..., 3 + axis] / 2)

        rise = self.offset[..., 2]
        top = torch.minimum(a[..., 5] / 2, rise + b[..., 5] / 2)
        bottom = torch.maximum(-a[..., 5] / 2, rise - b[..., 5] / 2)
        self.enclosing_height = a[..., 5] + b[..., 5] - (top - bottom)
        self.intersection = _area(polygon) * (top - bottom).clamp(min=0)
        self.union = a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - self.intersection
        self.iou = self.intersection / self.union


def _pairs(a: Tensor, b: Tensor, aligned: bool) -> _Pairs:
    return _Pairs(a, b) if aligned else _Pairs(a[..., :, None, :], b[..., None, :, :])


def _level(boxes: Tensor) -> Tensor:
    """Returns the boxes one unit high, all at the same z."""
    is_z_or_dz = torch.arange(7, device=boxes.device) % 3 == 2
    return boxes.masked_fill(is_z_or_dz, 1)


def box_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    pairs = _pairs(a, b, aligned)
    return pairs.iou.where(pairs.valid, 0)


def box_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    return box_iou_3d(_level(a), _level(b), aligned=aligned)


def box_intersection_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    pairs = _pairs(a, b, aligned)
    return pairs.intersection.where(pairs.valid, 0)


def box_intersection_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    return box_intersection_3d(_level(a), _level(b), aligned=aligned)


def box_giou_3d(a: Tensor, b: Tensor) -> Tensor:
    pairs = _Pairs(a, b)
    # A rotation keeps the area, and this one keeps a's corners from sharing an x.
    enclosing = (
        _hull_area(_rotated(pairs.corners, pairs.enclosing_height.new_tensor(0.5)))
        * pairs.enclosing_height
    )
    return (pairs.iou - 1 + pairs.union / enclosing).where(pairs.valid, -1)


def box_diou_3d(a: Tensor, b: Tensor) -> Tensor:
    pairs = _Pairs(a, b)
    gaps = pairs.corners[..., :, None, :] - pairs.corners[..., None, :, :]
    diagonal = gaps.square().sum(-1).amax((-2, -1)) + pairs.enclosing_height.square()
    return (pairs.iou - pairs.offset.square().sum(-1) / diagonal).where(pairs.valid, -1)
