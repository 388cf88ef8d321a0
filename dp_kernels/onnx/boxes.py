"""Overlaps and points in boxes, by their references in float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels import reference
from dp_kernels._core.internals import require

# In the order of the enum `Metric` in csrc/boxes/metrics.h.
METRICS = (
    reference.box_iou_bev,
    reference.box_iou_3d,
    reference.box_giou_3d,
    reference.box_diou_3d,
    reference.box_intersection_bev,
    reference.box_intersection_3d,
)
# For boxes that are apart, clipping leaves a rounding error where the kernels give exactly 0. It is
# about 1e-16 of the smaller box, times the ratio of the pair's longest side to its shortest. What
# is within this margin of that becomes 0, so that a test for `overlap > 0` still works.
NOISE = 1e-14
LARGEST_NOISE = 1e-3


def _with_spare_row(rows: Tensor) -> Tensor:
    """Returns rows that are never empty, and end with zeros whose result is to be dropped.

    ONNX Runtime 1.24 does not reduce an empty tensor along an axis that is counted from the end.
    """
    return F.pad(rows, (0, 0, 0, 1))


def _overlap(function: Callable[..., Tensor], a: Tensor, b: Tensor, axes: int, iou: bool) -> Tensor:
    """Returns an aligned IoU, or else an intersection, of boxes with this many sizes that count."""
    dtype = a.dtype
    a = a.double()
    b = b.double()
    sides = a[..., 3 : 3 + axes], b[..., 3 : 3 + axes]
    volume_a = sides[0].prod(-1)
    volume_b = sides[1].prod(-1)
    # The references work in the frame of their first box. In a huge one's, the other vanishes.
    is_first = (volume_a <= volume_b)[..., None]
    overlaps = function(a.where(is_first, b), b.where(is_first, a), aligned=True)
    ratio = torch.maximum(*sides).amax(-1) / torch.minimum(*sides).amin(-1)
    noise = (NOISE * ratio).clamp(max=LARGEST_NOISE) * volume_a.minimum(volume_b)
    if iou:
        noise = noise / volume_a.maximum(volume_b)
    return overlaps.masked_fill(overlaps < noise, 0).to(dtype)


def _metric(a: Tensor, b: Tensor, metric: int) -> Tensor:
    function = METRICS[metric]
    if function in (reference.box_giou_3d, reference.box_diou_3d):
        return function(a.double(), b.double()).to(a.dtype)
    axes = 2 if function in (reference.box_iou_bev, reference.box_intersection_bev) else 3
    return _overlap(function, a, b, axes, function in (reference.box_iou_bev, reference.box_iou_3d))


def aligned_iou(a: Tensor, b: Tensor, metric: int) -> Tensor:
    return _metric(_with_spare_row(a), _with_spare_row(b), metric)[..., :-1]


def pairwise_iou(a: Tensor, b: Tensor, metric: int) -> Tensor:
    return pairwise_metric(_with_spare_row(a), _with_spare_row(b), metric)[..., :-1, :-1]


def pairwise_metric(a: Tensor, b: Tensor, metric: int, wanted: Tensor | None = None) -> Tensor:
    """Returns the metric of the pairs in the mask `wanted`, or of all. Others' are unspecified."""
    is_near = _are_near(a, b, axes=2)
    chosen = is_near if wanted is None else is_near & wanted
    return _on_pairs(partial(_metric, metric=metric), a, b, chosen)


def oriented_iou(a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    a = _with_spare_row(a)
    b = _with_spare_row(b)
    iou = partial(_overlap, reference.oriented_box_iou, axes=3, iou=True)
    if aligned:
        return iou(a, b)[..., :-1]
    return _on_pairs(iou, a, b, _are_near(a, b, axes=3))[..., :-1, :-1]


def _are_near(a: Tensor, b: Tensor, axes: int) -> Tensor:
    """Returns whether the boxes' bounding circles or spheres meet, as ``[..., N, M]``."""
    # In float32, the square of a very large or a very small length would be infinite or 0.
    first = a.double().mT[..., None]
    second = b.double().mT[..., None, :]
    gaps = first[..., :axes, :, :] - second[..., :axes, :, :]
    diagonals = _length(first[..., 3 : 3 + axes, :, :]) + _length(second[..., 3 : 3 + axes, :, :])
    return _length(gaps) < 0.501 * diagonals  # with a margin for rounding


def _length(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(-3).sqrt()


def _on_pairs(
    function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, chosen: Tensor
) -> Tensor:
    """Computes the `chosen` pairs ``[..., N, M]``, since clipping is slow. Others are left at 0."""
    # Tracing needs to know that the list is not empty, so it always has the first pair.
    rows = torch.arange(chosen.shape[-2], device=a.device)
    columns = torch.arange(chosen.shape[-1], device=a.device)
    chosen = chosen | ((rows == 0)[:, None] & (columns == 0))
    *batch, i, j = chosen.nonzero().unbind(1)
    require(i.shape[0] > 0)
    values = function(a[*batch, i], b[*batch, j])
    places = chosen.flatten().long().cumsum(0).view(chosen.shape) - 1  # in the list of pairs
    return values[places.clamp(min=0)].where(chosen, 0)


def locate_points(points: Tensor, boxes: Tensor, all: bool) -> Tensor:
    points = _with_spare_row(points).double()
    boxes = _with_spare_row(boxes).double()
    is_upright = boxes.shape[-1] == 7
    if all:
        flags = reference.points_in_boxes if is_upright else reference.points_in_oriented_boxes
        return flags(points, boxes)[..., :-1, :-1]
    lowest = reference.points_to_boxes if is_upright else reference.points_to_oriented_boxes
    return lowest(points, boxes)[..., :-1]
