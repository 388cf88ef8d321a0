"""Greedy non-maximum suppression, by footprint, by volume or by the distance between centres.

Detections are taken by falling score, and one is kept unless a kept one suppresses it. Equal scores
go to the lower index, and NaN ranks highest, as in `torch.sort`. An empty box, or a centre that is
not finite, neither suppresses nor is suppressed.
"""

from numbers import Real

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments, widened

_ops = torch.ops.dp_kernels


def nms_bev(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None
) -> Tensor:
    """As `nms_3d`, by the IoU of the footprints."""
    return _trimmed(*_by_overlap("nms_bev", boxes, scores, iou_threshold, None, labels))


def nms_3d(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None
) -> Tensor:
    """Drops each box whose 3D IoU with a kept one exceeds the threshold.

    The comparison is made in the dtype that `box_iou_3d` returns. On a GPU the call waits for the
    number kept, which `batched_nms_3d` does not.

    Args:
        boxes: ``[N, 7]``.
        scores: ``[N]``.
        labels: ``[N]`` integers. If given, a box suppresses only those of its own label.

    Returns:
        The kept indices, by falling score.
    """
    return _trimmed(*_by_overlap("nms_3d", boxes, scores, iou_threshold, None, labels))


def nms_center(
    centers: Tensor, scores: Tensor, window: tuple[float, float], *, labels: Tensor | None = None
) -> Tensor:
    """Drops each centre that is closer than `window` to a kept one along both axes.

    This is BAAM's rule, whose window is (2.0, 1.5) metres in camera x and z. `centers` is
    ``[N, 2]``. Otherwise as `nms_3d`.
    """
    return _trimmed(*_by_center("nms_center", centers, scores, window, None, labels))


def batched_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `batched_nms_3d`, by the IoU of the footprints."""
    return _by_overlap("batched_nms_bev", boxes, scores, iou_threshold, max_keep, labels)


def batched_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`nms_3d` in each sample. Nothing waits for the GPU, so a CUDA graph can capture it.

    Args:
        boxes: ``[B, N, 7]``.
        scores: ``[B, N]``.
        max_keep: a sample stops once it has kept this many.
        labels: ``[B, N]`` integers.

    Returns:
        Kept indices ``[B, max_keep]`` by falling score, padded with -1, and their counts ``[B]``.
    """
    return _by_overlap("batched_nms_3d", boxes, scores, iou_threshold, max_keep, labels)


def batched_nms_center(
    centers: Tensor,
    scores: Tensor,
    window: tuple[float, float],
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`nms_center` in each sample of `centers` ``[B, N, 2]``. Otherwise as `batched_nms_3d`."""
    return _by_center("batched_nms_center", centers, scores, window, max_keep, labels)


def _by_overlap(
    op: str,
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch = _ranked(op, "boxes", boxes, 7, scores, max_keep, labels)
    if not (isinstance(threshold, Real) or getattr(threshold, "shape", None) == ()):
        raise TypeError(f"{op}: iou_threshold must be a number, got {threshold!r}")
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: iou_threshold must be in [0, 1], got {threshold}")
    return _ops.nms_by_overlap.default(*batch, threshold, op.endswith("3d"))


def _by_center(
    op: str,
    centers: Tensor,
    scores: Tensor,
    window: tuple[float, float],
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch = _ranked(op, "centers", centers, 2, scores, max_keep, labels)
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not (is_pair and all(isinstance(side, Real) for side in window)):
        raise TypeError(f"{op}: window must be a tuple of two numbers, got {window!r}")
    if not (window[0] >= 0 and window[1] >= 0):
        raise ValueError(f"{op}: window must not be negative, got {window}")
    return _ops.nms_by_center.default(*batch, *window)


def _ranked(
    op: str,
    name: str,
    records: Tensor,
    width: int,
    scores: Tensor,
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, int | None]:
    """The kernels' first arguments: a batch of records, their order, their labels and a limit."""
    check, batched = Arguments(op), op.startswith("batched")
    axes = "B N" if batched else "N"
    check.tensor(name, records, f"{axes} {width}")
    check.tensor("scores", scores, axes)
    if labels is not None:
        check.tensor("labels", labels, axes, INTEGERS)
        labels = (labels if batched else labels[None]).long().contiguous()
    if batched:
        check.count("max_keep", max_keep, least=0)
    else:
        records, scores, max_keep = records[None], scores[None], records.shape[0]
    order = scores.detach().argsort(dim=1, descending=True, stable=True).contiguous()
    return records.detach().to(widened(records.dtype)).contiguous(), order, labels, max_keep


def _trimmed(kept: Tensor, counts: Tensor) -> Tensor:
    count = counts.item()
    torch._check(count >= 0)  # for torch.compile, which cannot know the count
    torch._check(count <= kept.shape[1])
    return kept[0, :count]


@torch.library.register_fake("dp_kernels::nms_by_overlap")
@torch.library.register_fake("dp_kernels::nms_by_center")
def _(
    records: Tensor, order: Tensor, labels: Tensor | None, max_keep: int, *rule: float
) -> tuple[Tensor, Tensor]:
    return order.new_empty(order.shape[0], max_keep), order.new_empty(order.shape[0])
