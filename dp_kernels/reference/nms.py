"""NMS as a plain greedy loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dp_kernels.reference.boxes import box_iou_3d, box_iou_bev

Pair = tuple[float, float]
Limit = float | Sequence[float]
Window = Pair | Sequence[Pair]


def _greedy(
    detections: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    limits: Tensor,
    suppresses: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Returns the kept indices. `limits` has one row for all labels, or one for each."""
    waiting = scores.argsort(descending=True, stable=True)
    kept = [waiting[:0]]
    while len(waiting):
        best = waiting[:1]
        waiting = waiting[1:]
        kept.append(best)
        limit = limits if labels is None or len(limits) == 1 else limits[labels[best].long()]
        suppressed = suppresses(detections[best], detections[waiting], limit)
        if labels is not None:
            suppressed &= labels[waiting] == labels[best]
        waiting = waiting[~suppressed]
    return torch.cat(kept)


def _batched(
    nms: Callable[..., Tensor],
    detections: Tensor,
    scores: Tensor,
    rule: object,
    max_keep: int,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    kept = torch.full((len(detections), max_keep), -1, device=detections.device)
    for b, row in enumerate(kept):
        found = nms(detections[b], scores[b], rule, labels=None if labels is None else labels[b])
        row[: len(found)] = found[:max_keep]
    return kept, (kept >= 0).sum(1)


def nms_bev(
    boxes: Tensor, scores: Tensor, iou_threshold: Limit, *, labels: Tensor | None = None
) -> Tensor:
    limits = boxes.new_tensor(iou_threshold).view(-1)
    return _greedy(boxes, scores, labels, limits, lambda a, b, x: box_iou_bev(a, b)[0] > x)


def nms_3d(
    boxes: Tensor, scores: Tensor, iou_threshold: Limit, *, labels: Tensor | None = None
) -> Tensor:
    limits = boxes.new_tensor(iou_threshold).view(-1)
    return _greedy(boxes, scores, labels, limits, lambda a, b, x: box_iou_3d(a, b)[0] > x)


def nms_center(
    centers: Tensor, scores: Tensor, window: Window, *, labels: Tensor | None = None
) -> Tensor:
    limits = centers.new_tensor(window).view(-1, 2)
    return _greedy(centers, scores, labels, limits, lambda a, b, x: ((a - b).abs() < x).all(-1))


def nms_circle(
    centers: Tensor, scores: Tensor, radius: Limit, *, labels: Tensor | None = None
) -> Tensor:
    def suppresses(a: Tensor, b: Tensor, limit: Tensor) -> Tensor:
        is_finite = a.isfinite().all(-1) & b.isfinite().all(-1)
        return ((a - b).square().sum(-1).sqrt() <= limit) & is_finite

    return _greedy(centers, scores, labels, centers.new_tensor(radius).view(-1), suppresses)


def batched_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: Limit,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _batched(nms_bev, boxes, scores, iou_threshold, max_keep, labels)


def batched_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: Limit,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _batched(nms_3d, boxes, scores, iou_threshold, max_keep, labels)


def batched_nms_center(
    centers: Tensor,
    scores: Tensor,
    window: Window,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _batched(nms_center, centers, scores, window, max_keep, labels)


def batched_nms_circle(
    centers: Tensor, scores: Tensor, radius: Limit, max_keep: int, *, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _batched(nms_circle, centers, scores, radius, max_keep, labels)
