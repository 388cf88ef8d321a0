"""Greedy or soft NMS as one ONNX Loop, which takes a step for each detection that it keeps.

Outside the loop, axes count from the front. ONNX Runtime 1.24 does not reduce an empty tensor along
one that is counted from the end.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels import reference
from dp_kernels.onnx.boxes import METRICS, pairwise_metric
from dp_kernels.onnx.loop import while_loop

# It takes each sample's best detection [B, 1, width], all detections [B, N, width], the best one's
# limits [B, 1, count] and the mask [B, N] of its rivals. It returns the rivals that are suppressed.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def nms_by_overlap(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    limits: list[float],
    per_label: bool,
    in_3d: bool,
) -> tuple[Tensor, Tensor]:
    metric = METRICS.index(reference.box_iou_3d if in_3d else reference.box_iou_bev)

    def rule(best: Tensor, boxes: Tensor, threshold: Tensor, rivals: Tensor) -> Tensor:
        overlaps = pairwise_metric(best, boxes, metric, wanted=rivals[:, None])
        return rivals & (overlaps > threshold)[:, 0]

    read = boxes if in_3d else torch.cat([boxes[..., :2], boxes[..., 3:5], boxes[..., 6:]], dim=-1)
    sizes = boxes[..., 3 : 6 if in_3d else 5]
    is_solid = read.isfinite().all(2) & (sizes > 0).all(2)
    table = boxes.new_tensor(limits).view(-1, 1)
    return _greedy(boxes, is_solid, scores, labels, max_keep, table, per_label, rule)


def nms_by_center(
    centers: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    limits: list[float],
    per_label: bool,
) -> tuple[Tensor, Tensor]:
    def rule(best: Tensor, centers: Tensor, window: Tensor, rivals: Tensor) -> Tensor:
        return rivals & ((centers - best).abs() < window).all(-1)

    is_finite = centers.isfinite().all(2)
    table = centers.new_tensor(limits).view(-1, 2)
    return _greedy(centers, is_finite, scores, labels, max_keep, table, per_label, rule)


def nms_by_circle(
    centers: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    limits: list[float],
    per_label: bool,
) -> tuple[Tensor, Tensor]:
    def rule(best: Tensor, centers: Tensor, radius: Tensor, rivals: Tensor) -> Tensor:
        x, y = (centers - best).unbind(-1)
        return rivals & ((x * x + y * y).sqrt() <= radius[..., 0])

    is_finite = centers.isfinite().all(2)
    table = centers.new_tensor(limits).view(-1, 1)
    return _greedy(centers, is_finite, scores, labels, max_keep, table, per_label, rule)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    iou_threshold: float,
    is_gaussian: bool,
    sigma: float,
    min_score: float,
    in_3d: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A box has a score in `waiting` until it is kept or dropped, and in `final` once kept."""
    metric = METRICS.index(reference.box_iou_3d if in_3d else reference.box_iou_bev)
    dtype = scores.dtype

    def is_unfinished(room: Tensor, waiting: Tensor, final: Tensor) -> Tensor:
        return (waiting.sum() > 0) & (room[0] > 0)

    def keep_best(*given: Tensor) -> tuple[Tensor, ...]:
        room, waiting, final, boxes, groups, threshold, spread, least = given
        best = waiting.argmax(dim=1, keepdim=True)
        is_other = torch.arange(waiting.shape[1], device=best.device) != best
        rivals = is_other & (waiting > 0) & (groups == groups.gather(1, best))
        iou = pairwise_metric(_rows(boxes, best), boxes, metric, wanted=rivals[:, None])[:, 0]
        factor = torch.exp(-iou * iou / spread) if is_gaussian else 1 - iou
        lowered = (waiting * factor).where(rivals & (iou.to(dtype) > threshold), waiting)
        final = final + waiting.masked_fill(is_other, 0)
        return room - 1, lowered.where(is_other & (lowered > least), 0), final

    # A spare last box, which is never kept, lets a step run even if there are no others.
    boxes = F.pad(boxes.double(), (0, 0, 0, 1))
    waiting = F.pad(scores.double(), (0, 1))
    groups = torch.zeros_like(waiting).long() if labels is None else F.pad(labels, (0, 1))
    least = scores.new_tensor([min_score]).double()
    waiting = waiting.where(waiting > least, 0)
    start = groups.new_full((1,), max_keep), waiting, torch.zeros_like(waiting)
    constants = boxes, groups, scores.new_tensor([iou_threshold]), boxes.new_tensor([sigma]), least
    final = while_loop(is_unfinished, keep_best, start, constants, max_keep + 1)[2]

    kept_scores, order = F.pad(final, (0, max_keep)).topk(max_keep, dim=1)
    kept = order.masked_fill(kept_scores == 0, -1)
    return kept, kept_scores.to(dtype), (kept >= 0).sum(1)


def _ranking_keys(scores: Tensor) -> Tensor:
    """Returns keys above -inf, in the order of the scores.

    ONNX's ArgMax and TopK put the lower index first in a tie. They leave the place of NaN open, so
    NaN becomes infinity, and the infinities become the furthest finite numbers.
    """
    exact = scores.double()
    largest = exact.new_tensor(torch.finfo(torch.float64).max)
    return exact.minimum(largest).maximum(-largest).masked_fill(exact.isnan(), math.inf)


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.gather(1, indices[..., None].expand(-1, -1, tensor.shape[2]))


def _greedy(
    detections: Tensor,
    takes_part: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    table: Tensor,
    per_label: bool,
    rule: Rule,
) -> tuple[Tensor, Tensor]:
    """Returns the kept indices and their counts. `table` has a row of limits for each label.

    A detection that does not take part, such as padding, is kept and costs no step. Only those that
    are kept are sorted, since TensorRT's TopK returns at most 3,840.
    """
    # A spare last detection, which is never kept, lets a step run even if there are no others.
    keys = F.pad(_ranking_keys(scores), (0, 1), value=-math.inf)
    detections = F.pad(detections, (0, 0, 0, 1))
    takes_part = F.pad(takes_part.long(), (0, 1)) > 0
    groups = torch.zeros_like(keys, dtype=torch.int64) if labels is None else F.pad(labels, (0, 1))
    rows = groups if per_label else torch.zeros_like(groups)
    known = rows.clamp(0, table.shape[0] - 1)

    def is_unfinished(room: Tensor, waiting: Tensor, survives: Tensor) -> Tensor:
        return (waiting.sum() > 0) & (room[0] > 0)

    def keep_best(*given: Tensor) -> tuple[Tensor, ...]:
        room, waiting, survives, keys, detections, groups, limits = given
        best = keys.where(waiting, -math.inf).argmax(dim=1, keepdim=True)
        waiting = waiting & (torch.arange(waiting.shape[1], device=best.device) != best)
        rivals = waiting if labels is None else waiting & (groups == groups.gather(1, best))
        spared = ~rule(_rows(detections, best), detections, _rows(limits, best), rivals)
        return room - 1, waiting & spared, survives & spared

    start = groups.new_full((1,), max_keep), takes_part, torch.ones_like(takes_part)
    constants = keys, detections, groups, table[known]
    survives = while_loop(is_unfinished, keep_best, start, constants, max_keep + 1)[2]

    # Those that still wait rank behind `max_keep` kept ones.
    keys = F.pad(keys.where(survives, -math.inf), (0, max_keep), value=-math.inf)
    best_keys, order = keys.topk(max_keep, dim=1)
    kept = order.masked_fill(best_keys == -math.inf, -1)
    has_unknown_label = (rows != known).sum(1) > 0
    kept = kept.masked_fill(has_unknown_label[:, None], -1)
    return kept, (kept >= 0).sum(1).masked_fill(has_unknown_label, -1)
