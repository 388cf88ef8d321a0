"""Greedy non-maximum suppression, by footprint, by volume or by the distance between centres.

Detections are taken by descending score, and one is kept unless a kept one suppresses it. Of equal
scores the lower index comes first, and NaN ranks highest, as in `torch.sort`. An empty box, or a
centre that is not finite, neither suppresses nor is suppressed.
"""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dp_kernels.calls import Call, checked
from dp_kernels.checks import INTEGERS, Arguments, as_real
from dp_kernels.dispatch import CudaKernel
from dp_kernels.examples import Examples
from dp_kernels.ops import declare


@CudaKernel
def _nms_by_overlap(
    boxes: Tensor,
    order: Tensor,
    labels: Tensor | None,
    max_keep: int,
    threshold: float,
    in_3d: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the kept indices padded with -1, and their counts. `order` sorts the scores."""
    return order.new_empty(order.shape[0], max_keep), order.new_empty(order.shape[0])


@CudaKernel
def _nms_by_center(
    centers: Tensor,
    order: Tensor,
    labels: Tensor | None,
    max_keep: int,
    window_x: float,
    window_y: float,
) -> tuple[Tensor, Tensor]:
    return order.new_empty(order.shape[0], max_keep), order.new_empty(order.shape[0])


def _example_scores(make: Examples, *shape: int) -> dict[str, Any]:
    scored = {"scores": make.constant(*shape), "labels": make.integers(2, *shape)}
    return scored | ({"max_keep": 99} if len(shape) > 1 else {})


def _box_example(make: Examples, *batch: int) -> dict[str, Any]:
    shape = *batch, make.sizes(300, 2500)
    return {"boxes": make.boxes(*shape), "iou_threshold": 0.1} | _example_scores(make, *shape)


def _center_example(make: Examples, *batch: int) -> dict[str, Any]:
    shape = *batch, make.sizes(300, 2500)
    centers = make.constant(*shape, 2)
    return {"centers": centers, "window": (0.2, 0.15)} | _example_scores(make, *shape)


@declare(_nms_by_overlap, _box_example)
def nms_bev(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the boxes that NMS keeps in the bird's-eye view.

    It compares the IoU of the footprints, and ignores z and dz. See `nms_3d` for the arguments.
    """
    return _without_padding(*_by_overlap("nms_bev", boxes, scores, iou_threshold, None, labels))


@declare(_nms_by_overlap, _box_example)
def nms_3d(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the boxes that NMS keeps, by descending score.

    A box is dropped if its 3D IoU with a kept one exceeds the threshold. The comparison is made in
    the dtype that `box_iou_3d` returns. On a GPU the call synchronises to learn K, which
    `batched_nms_3d` does not.

    Args:
        boxes: ``[N, 7]``.
        scores: ``[N]``.
        labels: ``[N]`` integers. If given, a box suppresses only those of its own label.
    """
    return _without_padding(*_by_overlap("nms_3d", boxes, scores, iou_threshold, None, labels))


@declare(_nms_by_center, _center_example)
def nms_center(
    centers: Tensor, scores: Tensor, window: tuple[float, float], *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the centres ``[N, 2]`` that NMS by distance keeps.

    A centre is dropped if it is closer than `window` to a kept one along both axes. This is BAAM's
    rule, whose window is (2.0, 1.5) metres in the camera's x and z. See `nms_3d` for the other
    arguments.
    """
    return _without_padding(*_by_center("nms_center", centers, scores, window, None, labels))


@declare(_nms_by_overlap, lambda make: _box_example(make, 2))
def batched_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `nms_bev` on each sample. See `batched_nms_3d` for the arguments and the results."""
    return _by_overlap("batched_nms_bev", boxes, scores, iou_threshold, max_keep, labels)


@declare(_nms_by_overlap, lambda make: _box_example(make, 2))
def batched_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `nms_3d` on each sample. It never synchronises, so a CUDA graph can capture it.

    Args:
        boxes: ``[B, N, 7]``.
        scores: ``[B, N]``.
        max_keep: a sample stops once it has kept this many.
        labels: ``[B, N]`` integers.

    Returns:
        The kept indices ``[B, max_keep]`` by descending score, padded with -1, and the number kept
            in each sample ``[B]``.
    """
    return _by_overlap("batched_nms_3d", boxes, scores, iou_threshold, max_keep, labels)


@declare(_nms_by_center, lambda make: _center_example(make, 2))
def batched_nms_center(
    centers: Tensor,
    scores: Tensor,
    window: tuple[float, float],
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `nms_center` on each sample of `centers` ``[B, N, 2]``.

    See `batched_nms_3d` for the other arguments and the results.
    """
    return _by_center("batched_nms_center", centers, scores, window, max_keep, labels)


def _by_overlap(
    op: str,
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = _check(op, "boxes", boxes, 7, scores, max_keep, labels)
    if getattr(threshold, "shape", None) == ():
        threshold = threshold.item()  # type: ignore[attr-defined]
    if not isinstance(threshold, Real):
        raise TypeError(f"{op}: iou_threshold must be a number, got {threshold!r}")
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: iou_threshold must be in [0, 1], got {threshold}")
    batch = _kernel_inputs(call, boxes, scores, labels)
    return call.run(_nms_by_overlap, *batch, threshold, op.endswith("3d"))


def _by_center(
    op: str,
    centers: Tensor,
    scores: Tensor,
    window: tuple[float, float],
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = _check(op, "centers", centers, 2, scores, max_keep, labels)
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not (is_pair and all(isinstance(side, Real) for side in window)):
        raise TypeError(f"{op}: window must be a tuple of two numbers, got {window!r}")
    if not (window[0] >= 0 and window[1] >= 0):
        raise ValueError(f"{op}: window must not be negative, got {window}")
    return call.run(_nms_by_center, *_kernel_inputs(call, centers, scores, labels), *window)


@checked
def _check(
    check: Arguments,
    name: str,
    detections: Tensor,
    width: int,
    scores: Tensor,
    max_keep: int | None,
    labels: Tensor | None,
) -> int:
    """Checks the tensors, and returns the most detections that a sample may keep."""
    axes = "B N" if check.op.startswith("batched") else "N"
    check.tensor(name, detections, f"{axes} {width}")
    check.tensor("scores", scores, axes)
    if labels is not None:
        check.tensor("labels", labels, axes, INTEGERS)
    return detections.shape[0] if axes == "N" else check.count("max_keep", max_keep, least=0)


def _kernel_inputs(
    call: Call, detections: Tensor, scores: Tensor, labels: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Returns the kernels' first arguments: batched detections, their order, labels, max_keep."""
    if scores.dim() == 1:
        detections, scores = detections[None], scores[None]
        labels = None if labels is None else labels[None]
    order = scores.detach().argsort(dim=1, descending=True, stable=True).contiguous()
    labels = None if labels is None else labels.long().contiguous()
    return as_real(detections.detach()), order, labels, call.derived


def _without_padding(kept: Tensor, counts: Tensor) -> Tensor:
    count = counts.item()
    torch._check(count >= 0)  # for torch.compile, which cannot know the count
    torch._check(count <= kept.shape[1])
    return kept[0, :count]
