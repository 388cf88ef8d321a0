"""Soft NMS (Bodla et al., ICCV 2017), which lowers the scores of boxes that NMS would drop."""

from typing import Any, Literal

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import checked
from dp_kernels.checks import Arguments
from dp_kernels.dispatch import CudaKernel
from dp_kernels.nms import check_detections, kernel_inputs, without_padding
from dp_kernels.ops import declare

Rule = tuple[float, str, float, float]  # iou_threshold, method, sigma and min_score


@CudaKernel
def _soft_nms(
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
    batch = scores.shape[0]
    kept = scores.new_empty(batch, max_keep, dtype=torch.int64)
    return kept, scores.new_empty(batch, max_keep), scores.new_empty(batch, dtype=torch.int64)


def _example(make: Examples) -> dict[str, Any]:
    count = make.sizes(40, 300)
    scored = {"scores": make.constant(count), "labels": make.integers(2, count)}
    return {"boxes": make.boxes(count), "iou_threshold": 0.1, "min_score": 0.3} | scored


def _batched_example(make: Examples) -> dict[str, Any]:
    shape = 2, make.sizes(40, 600)
    rule = {"iou_threshold": 0.0, "max_keep": 20, "method": "gaussian"}
    return {"boxes": make.boxes(*shape), "scores": make.constant(*shape)} | rule


@declare(_soft_nms, _example)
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
    """Runs `soft_nms_3d` on the IoU of the footprints, and so ignores z and dz."""
    rule = iou_threshold, method, sigma, min_score
    return _single(*_run("soft_nms_bev", boxes, scores, None, labels, rule))


@declare(_soft_nms, _example)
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
    """Returns the indices ``[K]`` of the boxes that soft NMS keeps, and their lowered scores.

    It keeps the box with the highest score, lowers the scores of the others that overlap it, and
    repeats. Of equal scores the lower index comes first. An empty box neither lowers a score nor
    has its own lowered. The scores are lowered in float64, and have no gradient. On a GPU the call
    synchronises to learn K, which `batched_soft_nms_3d` does not.

    Args:
        boxes: ``[N, 7]``.
        scores: ``[N]``, such as probabilities, but not logits.
        iou_threshold: a score is lowered if the IoU exceeds this. The paper's Gaussian rule has 0.
        method: "linear" multiplies the score by 1 − IoU, and "gaussian" by exp(−IoU² / sigma).
        min_score: a box is dropped unless its score exceeds this, so a score of 0 marks padding.
        labels: ``[N]`` integers. If given, a box lowers only the scores of its own label.

    Returns:
        The indices and the scores, by descending score. The scores are float64 if an input is, and
            otherwise float32.
    """
    rule = iou_threshold, method, sigma, min_score
    return _single(*_run("soft_nms_3d", boxes, scores, None, labels, rule))


@declare(_soft_nms, _batched_example)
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
    """Runs `soft_nms_bev` on each sample. See `batched_soft_nms_3d` for the shapes."""
    rule = iou_threshold, method, sigma, min_score
    return _run("batched_soft_nms_bev", boxes, scores, max_keep, labels, rule)


@declare(_soft_nms, _batched_example)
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
    """Runs `soft_nms_3d` on each sample. It never synchronises, so a CUDA graph can capture it.

    Args:
        boxes: ``[B, N, 7]``. `scores` and `labels` are ``[B, N]``.
        max_keep: a sample stops once it has kept this many.

    Returns:
        The kept indices ``[B, max_keep]``, padded with -1, their scores, padded with 0, and the
            number kept in each sample ``[B]``.
    """
    rule = iou_threshold, method, sigma, min_score
    return _run("batched_soft_nms_3d", boxes, scores, max_keep, labels, rule)


def _run(
    op: str, boxes: Tensor, scores: Tensor, max_keep: int | None, labels: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor, Tensor]:
    call = _check(op, boxes, scores, max_keep, labels, rule)
    boxes, scores, labels, max_keep = kernel_inputs(call, boxes, scores, labels)
    if boxes.dtype != scores.dtype:
        boxes = boxes.double()
        scores = scores.double()
    iou_threshold, method, sigma, min_score = rule
    numbers = float(iou_threshold), method == "gaussian", float(sigma), float(min_score)
    return call.run(_soft_nms, boxes, scores, labels, max_keep, *numbers, op.endswith("3d"))


def _single(kept: Tensor, scores: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    indices = without_padding(kept, counts)
    return indices, scores[0, : indices.shape[0]]


@checked
def _check(
    check: Arguments,
    boxes: Tensor,
    scores: Tensor,
    max_keep: int | None,
    labels: Tensor | None,
    rule: Rule,
) -> int:
    """Returns the most boxes that a sample may keep."""
    most = check_detections(check, "boxes", boxes, 7, scores, max_keep, labels)
    check.constant("boxes", boxes)
    check.constant("scores", scores)
    iou_threshold, method, sigma, min_score = rule
    check.number("iou_threshold", iou_threshold)
    check.number("sigma", sigma)
    check.number("min_score", min_score, least=0)
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"{check.op}: iou_threshold must be in [0, 1], got {iou_threshold}")
    if method not in ("linear", "gaussian"):
        raise ValueError(f"{check.op}: method must be 'linear' or 'gaussian', got {method!r}")
    if sigma <= 0:
        raise ValueError(f"{check.op}: sigma must be positive, got {sigma}")
    return most
