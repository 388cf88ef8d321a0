"""Soft NMS as a plain loop, in float64."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from dp_kernels.reference.boxes import box_iou_3d, box_iou_bev

Rule = tuple[float, str, float, float]  # iou_threshold, method, sigma and min_score


def _soft_nms(
    overlap: Callable[[Tensor, Tensor], Tensor],
    boxes: Tensor,
    scores: Tensor,
    max_keep: int,
    labels: Tensor | None,
    rule: Rule,
) -> tuple[Tensor, Tensor, Tensor]:
    iou_threshold, method, sigma, min_score = rule
    dtype = torch.promote_types(torch.result_type(boxes, scores), torch.float32)
    least = torch.tensor(min_score, dtype=dtype).item()
    kept = torch.full((len(boxes), max_keep), -1, device=boxes.device)
    kept_scores = torch.zeros_like(kept, dtype=dtype)
    for b, sample in enumerate(boxes.double()):
        current = scores[b].double()
        for place in range(max_keep):
            is_waiting = current > least
            if not is_waiting.any():
                break
            current = current.where(is_waiting, 0)
            best = int(current.argmax())
            kept[b, place] = best
            kept_scores[b, place] = current[best]
            current[best] = 0
            if labels is not None:
                is_waiting &= labels[b] == labels[b, best]
            iou = overlap(sample[best, None], sample[is_waiting])[0]
            factor = torch.exp(-iou.square() / sigma) if method == "gaussian" else 1 - iou
            current[is_waiting] *= factor.where(iou.to(dtype) > iou_threshold, 1)
    return kept, kept_scores, (kept >= 0).sum(1)


def _single(
    overlap: Callable[[Tensor, Tensor], Tensor],
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    rule: Rule,
) -> tuple[Tensor, Tensor]:
    labels = None if labels is None else labels[None]
    kept, lowered, _ = _soft_nms(overlap, boxes[None], scores[None], len(boxes), labels, rule)
    return kept[kept >= 0], lowered[kept >= 0]


def soft_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    method: Literal["linear", "gaussian"] = "linear",
    sigma: float = 0.5,
    min_score: float = 0.001,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rule = iou_threshold, method, sigma, min_score
    return _single(box_iou_bev, boxes, scores, labels, rule)


def soft_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    method: Literal["linear", "gaussian"] = "linear",
    sigma: float = 0.5,
    min_score: float = 0.001,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rule = iou_threshold, method, sigma, min_score
    return _single(box_iou_3d, boxes, scores, labels, rule)


def batched_soft_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    method: Literal["linear", "gaussian"] = "linear",
    sigma: float = 0.5,
    min_score: float = 0.001,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    rule = iou_threshold, method, sigma, min_score
    return _soft_nms(box_iou_bev, boxes, scores, max_keep, labels, rule)


def batched_soft_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    method: Literal["linear", "gaussian"] = "linear",
    sigma: float = 0.5,
    min_score: float = 0.001,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    rule = iou_threshold, method, sigma, min_score
    return _soft_nms(box_iou_3d, boxes, scores, max_keep, labels, rule)
