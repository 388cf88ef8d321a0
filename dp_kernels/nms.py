"""Greedy non-maximum suppression, by footprint, by volume or by the distance between centres.

Detections are taken by descending score, and one is kept unless a kept one suppresses it. Of equal
scores the lower index comes first, and NaN ranks highest, as in `torch.sort`. An empty box, or a
centre that is not finite, neither suppresses nor is suppressed.

With `labels`, the threshold, window or radius may be a sequence with one entry for each label, from
0 up. A label outside it is an error. A GPU cannot raise that without waiting, so there the batched
forms give the label's sample a count of -1.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels._core.internals import require
from dp_kernels.calls import Call, checked
from dp_kernels.checks import INTEGERS, Arguments, as_real
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare

Pair = tuple[float, float]
Limit = float | Sequence[float]  # one number, or one for each label
Window = Pair | Sequence[Pair]


def _results(scores: Tensor, max_keep: int) -> tuple[Tensor, Tensor]:
    """Allocates the kept indices, which are padded with -1, and their counts."""
    batch = scores.shape[0]
    kept = scores.new_empty(batch, max_keep, dtype=torch.int64)
    counts = scores.new_empty(batch, dtype=torch.int64)
    return kept, counts


@CudaKernel
def _nms_by_overlap(
    detections: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    limits: list[float],
    per_label: bool,
    in_3d: bool,
) -> tuple[Tensor, Tensor]:
    """NMS by IoU. `limits` holds the rule's numbers or, if `per_label`, those of each label."""
    return _results(scores, max_keep)


@CudaKernel
def _nms_by_center(
    detections: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    limits: list[float],
    per_label: bool,
) -> tuple[Tensor, Tensor]:
    return _results(scores, max_keep)


@CudaKernel
def _nms_by_circle(
    detections: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_keep: int,
    limits: list[float],
    per_label: bool,
) -> tuple[Tensor, Tensor]:
    return _results(scores, max_keep)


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


def _circle_example(make: Examples, *batch: int) -> dict[str, Any]:
    arguments = _center_example(make, *batch)
    return {"radius": arguments.pop("window")} | arguments  # one for each of the two labels


@declare(_nms_by_overlap, _box_example)
def nms_bev(
    boxes: Tensor, scores: Tensor, iou_threshold: Limit, *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the boxes that NMS keeps in the bird's-eye view.

    It compares the IoU of the footprints, and ignores z and dz. See `nms_3d` for the arguments.
    """
    return without_padding(*_by_overlap("nms_bev", boxes, scores, iou_threshold, None, labels))


@declare(_nms_by_overlap, _box_example)
def nms_3d(
    boxes: Tensor, scores: Tensor, iou_threshold: Limit, *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the boxes that NMS keeps, by descending score.

    A box is dropped if its 3D IoU with a kept one exceeds the threshold. The comparison is made in
    the dtype that `box_iou_3d` returns. On a GPU the call synchronises to learn K, which
    `batched_nms_3d` does not.

    Args:
        boxes: ``[N, 7]``.
        scores: ``[N]``.
        iou_threshold: a number or, with `labels`, a sequence with one for each label from 0 up.
        labels: ``[N]`` integers. If given, a box suppresses only those of its own label.
    """
    return without_padding(*_by_overlap("nms_3d", boxes, scores, iou_threshold, None, labels))


@declare(_nms_by_center, _center_example)
def nms_center(
    centers: Tensor, scores: Tensor, window: Window, *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the centres ``[N, 2]`` that NMS by distance keeps.

    A centre is dropped if it is closer than `window` to a kept one along both axes. This is BAAM's
    rule, whose window is (2.0, 1.5) metres in the camera's x and z. See `nms_3d` for the other
    arguments.
    """
    return without_padding(*_by_center("nms_center", centers, scores, window, None, labels))


@declare(_nms_by_circle, _circle_example)
def nms_circle(
    centers: Tensor, scores: Tensor, radius: Limit, *, labels: Tensor | None = None
) -> Tensor:
    """Returns the indices ``[K]`` of the centres ``[N, 2]`` that CenterPoint's circle NMS keeps.

    A centre is dropped if its distance from a kept one is at most `radius`. The distance is not
    squared, and is computed in float32 unless the centres are float64. See `nms_3d` for the other
    arguments.
    """
    return without_padding(*_by_circle("nms_circle", centers, scores, radius, None, labels))


@declare(_nms_by_overlap, lambda make: _box_example(make, 2))
def batched_nms_bev(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: Limit,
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
    iou_threshold: Limit,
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
    window: Window,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `nms_center` on each sample of `centers` ``[B, N, 2]``.

    See `batched_nms_3d` for the other arguments and the results.
    """
    return _by_center("batched_nms_center", centers, scores, window, max_keep, labels)


@declare(_nms_by_circle, lambda make: _circle_example(make, 2))
def batched_nms_circle(
    centers: Tensor, scores: Tensor, radius: Limit, max_keep: int, *, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Runs `nms_circle` on each sample of `centers` ``[B, N, 2]``.

    See `batched_nms_3d` for the other arguments and the results.
    """
    return _by_circle("batched_nms_circle", centers, scores, radius, max_keep, labels)


def _by_overlap(
    op: str,
    boxes: Tensor,
    scores: Tensor,
    given: Limit,
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = _check(op, "boxes", boxes, 7, scores, max_keep, labels)
    limits, per_label = _limits(op, "iou_threshold", given, labels)
    if not all(0 <= threshold <= 1 for threshold in limits):
        raise ValueError(f"{op}: iou_threshold must be in [0, 1], got {given}")
    batch = kernel_inputs(call, boxes, scores, labels)
    return call.run(_nms_by_overlap, *batch, limits, per_label, op.endswith("3d"))


def _by_center(
    op: str,
    centers: Tensor,
    scores: Tensor,
    window: Window,
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = _check(op, "centers", centers, 2, scores, max_keep, labels)
    limits = _limits(op, "window", window, labels, is_pair=True)
    return call.run(_nms_by_center, *kernel_inputs(call, centers, scores, labels), *limits)


def _by_circle(
    op: str,
    centers: Tensor,
    scores: Tensor,
    radius: Limit,
    max_keep: int | None,
    labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = _check(op, "centers", centers, 2, scores, max_keep, labels)
    limits = _limits(op, "radius", radius, labels)
    return call.run(_nms_by_circle, *kernel_inputs(call, centers, scores, labels), *limits)


def _numbers(value: Any, is_pair: bool) -> list[float] | None:
    """Returns the numbers of one limit, or None if `value` is not one."""
    if not is_pair:
        return [float(value)] if isinstance(value, float | Real) else None
    has_two = isinstance(value, tuple | list) and len(value) == 2
    if has_two and all(isinstance(x, Real) for x in value):
        return [float(x) for x in value]
    return None


def _limits(
    op: str, name: str, given: Any, labels: Tensor | None, is_pair: bool = False
) -> tuple[list[float], bool]:
    """Returns the kernels' `limits` and `per_label`. A tensor or an array serves as a sequence."""
    value = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    limits = _numbers(value, is_pair)
    per_label = limits is None
    if limits is None:
        parts = [_numbers(x, is_pair) for x in value] if isinstance(value, tuple | list) else []
        if not parts or None in parts or labels is None:
            one = "a tuple of two numbers" if is_pair else "a number"
            raise TypeError(
                f"{op}: {name} must be {one} or, with labels, a sequence with one for each label, "
                f"got {given!r}"
            )
        limits = [number for part in parts for number in part or ()]
    if name != "iou_threshold" and not all(number >= 0 for number in limits):
        raise ValueError(f"{op}: {name} must not be negative, got {given}")
    return limits, per_label


def check_detections(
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


_check = checked(check_detections)


def kernel_inputs(
    call: Call, detections: Tensor, scores: Tensor, labels: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Returns the kernels' first arguments: batched detections, scores, labels, max_keep."""
    if scores.dim() == 1:
        detections = detections[None]
        scores = scores[None]
        labels = None if labels is None else labels[None]
    labels = None if labels is None else labels.long().contiguous()
    return as_real(detections.detach()), as_real(scores.detach()), labels, call.derived


def without_padding(kept: Tensor, counts: Tensor) -> Tensor:
    if torch.jit.is_tracing():  # its graph must not keep the example's count
        return kept[kept >= 0]
    count = counts.item()
    require(  # this also bounds the count for torch.compile
        count >= 0,
        lambda: "NMS has a limit for each label from 0 up, but labels holds one that has none",
    )
    require(count <= kept.shape[1])
    return kept[0, :count]
