"""IoU by Sutherland-Hodgman clipping and the shoelace formula, and the plain greedy NMS loop."""

import torch
from torch import Tensor


def _corners(boxes: Tensor) -> Tensor:
    """``[..., 4, 2]``, counter-clockwise about the box's centre, in its own frame."""
    return boxes.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * boxes[..., None, 3:5] / 2


def _turned(points: Tensor, angle: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    cos, sin = angle.cos()[..., None], angle.sin()[..., None]
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def _clipped(polygon: Tensor, axis: int, limit: Tensor) -> Tensor:
    """Cuts the polygon to |coordinate| <= limit, with three vertices for each that it had.

    Every edge gains its two crossings; vertices outside then slide onto the limit, where they
    enclose nothing.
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


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    center = _turned((b[..., :2] - a[..., :2])[..., None, :], -a[..., 6])
    polygon = center + _turned(_corners(b), b[..., 6] - a[..., 6])
    for axis in (0, 1):
        polygon = _clipped(polygon, axis, a[..., 3 + axis] / 2)
    x, y = (polygon - polygon[..., :1, :]).unbind(-1)
    return ((x * y.roll(-1, dims=-1) - y * x.roll(-1, dims=-1)).sum(-1) / 2).clamp(min=0)


def box_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    if not aligned:
        a, b = a[..., :, None, :], b[..., None, :, :]
    a, b = torch.broadcast_tensors(a, b)
    valid = a.isfinite().all(-1) & b.isfinite().all(-1)
    valid &= (a[..., 3:6] > 0).all(-1) & (b[..., 3:6] > 0).all(-1)
    a, b = a.where(valid[..., None], 1), b.where(valid[..., None], 1)
    rise = b[..., 2] - a[..., 2]
    top = torch.minimum(a[..., 5] / 2, rise + b[..., 5] / 2)
    bottom = torch.maximum(-a[..., 5] / 2, rise - b[..., 5] / 2)
    shared = _shared_area(a, b) * (top - bottom).clamp(min=0)
    return (shared / (a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - shared)).where(valid, 0)


def box_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    vertical = torch.tensor([0, 0, 1, 0, 0, 1, 0], dtype=torch.bool, device=a.device)
    return box_iou_3d(a.masked_fill(vertical, 1), b.masked_fill(vertical, 1), aligned=aligned)


def batched_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    kept = torch.full((len(boxes), max_keep), -1, device=boxes.device)
    for b in range(len(boxes)):
        waiting = scores[b].argsort(descending=True, stable=True)
        for slot in range(max_keep):
            if len(waiting) == 0:
                break
            best, waiting = waiting[0], waiting[1:]
            kept[b, slot] = best
            struck = box_iou_3d(boxes[b, best][None], boxes[b, waiting])[0] > iou_threshold
            if labels is not None:
                struck &= labels[b, waiting] == labels[b, best]
            waiting = waiting[~struck]
    return kept, (kept >= 0).sum(1)
