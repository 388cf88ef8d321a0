"""NMS as a plain greedy loop."""

from collections.abc import Callable

import torch
from torch import Tensor

from dp_kernels.reference.boxes import box_iou_3d, box_iou_bev


def _greedy(
    detections: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    suppresses: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    waiting = scores.argsort(descending=True, stable=True)
    kept = [waiting[:0]]
    while len(waiting):
        best, waiting = waiting[:1], waiting[1:]
        kept.append(best)
        suppressed = suppresses(detections[best], detections[waiting])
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
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None
) -> Tensor:
    return _greedy(boxes, scores, labels, lambda a, b: box_iou_bev(a, b)[0] > iou_threshold)


def nms_3d(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None
) -> Tensor:
    return _greedy(boxes, scores, labels, lambda a, b: box_iou_3d(a, b)[0] > iou_threshold)


def nms_center(
    centers: Tensor, scores: Tensor, window: tuple[float, float], *, labels: Tensor | None = None
) -> Tensor:
    limits = centers.new_tensor(window)
    return _greedy(centers, scores, labels, lambda a, b: ((a - b).abs() < limits).all(-1))


def batched_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _batched(nms_bev, boxes, scores, iou_threshold, max_keep, labels)


def batched_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _batched(nms_3d, boxes, scores, iou_threshold, max_keep, labels)


def batched_nms_center(
    centers: Tensor,
    scores: Tensor,
    window: tuple[float, float],
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _batched(nms_center, centers, scores, window, max_keep, labels)
