"""Overlaps and points in boxes, by their references in float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dp_kernels import reference
from dp_kernels.internals import require

# In the order of the enum `Metric` in csrc/boxes/metrics.h.
METRICS = (
    reference.box_iou_bev,
    reference.box_iou_3d,
    reference.box_giou_3d,
    reference.box_diou_3d,
    reference.box_intersection_bev,
    reference.box_intersection_3d,
)
# Clipping leaves a rounding error of about 1e-16 for boxes that are apart, where the kernels give
# exactly 0. Smaller overlaps than this become 0, so that a test for `overlap > 0` still works.
SMALLEST_OVERLAP = 1e-12


def _without_noise(overlaps: Tensor) -> Tensor:
    return overlaps.masked_fill(overlaps.abs() < SMALLEST_OVERLAP, 0)


def aligned_iou(a: Tensor, b: Tensor, metric: int) -> Tensor:
    function = METRICS[metric]
    is_always_aligned = function in (reference.box_giou_3d, reference.box_diou_3d)
    options = {} if is_always_aligned else {"aligned": True}
    return _without_noise(function(a.double(), b.double(), **options)).to(a.dtype)


def pairwise_iou(a: Tensor, b: Tensor, metric: int, wanted: Tensor | None = None) -> Tensor:
    """`wanted` is a mask of the pairs to compute. The results for the others are unspecified."""
    is_near = _are_near(a, b, axes=2)
    chosen = is_near if wanted is None else is_near & wanted
    return _on_pairs(partial(aligned_iou, metric=metric), a, b, chosen)


def oriented_iou(a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    if not aligned:
        return _on_pairs(partial(oriented_iou, aligned=True), a, b, _are_near(a, b, axes=3))
    overlaps = reference.oriented_box_iou(a.double(), b.double(), aligned=True)
    return _without_noise(overlaps).to(a.dtype)


def _are_near(a: Tensor, b: Tensor, axes: int) -> Tensor:
    """Returns whether the boxes' bounding circles or spheres meet, as ``[..., N, M]``."""
    first, second = a.mT[..., None], b.mT[..., None, :]
    gaps = first[..., :axes, :, :] - second[..., :axes, :, :]
    sizes = (t[..., 3 : 3 + axes, :, :] for t in (first, second))
    one, other = ((size * size).sum(-3).sqrt() for size in sizes)
    return (gaps * gaps).sum(-3).sqrt() < 0.501 * (one + other)  # with a margin for rounding


def _on_pairs(
    function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, chosen: Tensor
) -> Tensor:
    """Computes the `chosen` pairs ``[..., N, M]``, since clipping is slow. Others are left at 0."""
    # Tracing needs to know that the list is not empty, so it always has the first pair.
    rows, columns = (torch.arange(n, device=a.device) for n in chosen.shape[-2:])
    chosen = chosen | ((rows == 0)[:, None] & (columns == 0))
    *batch, i, j = chosen.nonzero().unbind(1)
    require(i.shape[0] > 0)
    values = function(a[*batch, i], b[*batch, j])
    places = chosen.flatten().long().cumsum(0).view(chosen.shape) - 1  # in the list of pairs
    return values[places.clamp(min=0)].where(chosen, 0)


def locate_points(points: Tensor, boxes: Tensor, all: bool) -> Tensor:
    function = reference.points_in_boxes if all else reference.points_to_boxes
    return function(points.double(), boxes.double())
