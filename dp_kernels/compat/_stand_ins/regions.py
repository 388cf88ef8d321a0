"""mmcv's NMS and RoI align of upright rectangles. torchvision is imported late, as it is slow."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels import nms_bev, soft_nms_bev
from dp_kernels.compat._stand_ins.boxes import JUST_UNDER_ONE
from dp_kernels.compat._stand_ins.buffers import fill
from dp_kernels.convert import from_mmcv

LINEAR = 1  # mmcv's `method`
GAUSSIAN = 2
AVERAGE = 1  # mmcv's `pool_mode`


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """With an `offset` of 1, a rectangle includes its last row and column of pixels."""
    import torchvision

    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    if scores.dtype is not boxes.dtype:
        scores = scores.to(boxes.dtype)
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Returns the kept indices, and writes those rectangles with their new scores to `dets`."""
    size = boxes[:, 2:] - boxes[:, :2] + offset
    rectangles = torch.cat([boxes[:, :2] + size / 2, size, torch.zeros_like(size[:, :1])], dim=1)
    upright = from_mmcv(rectangles.detach())
    threshold = iou_threshold * JUST_UNDER_ONE  # mmcv also acts at an IoU equal to it
    if method == LINEAR:
        kept, lowered = soft_nms_bev(upright, scores, threshold, min_score=min_score)
    elif method == GAUSSIAN:
        rule: dict[str, Any] = {"method": "gaussian", "sigma": sigma, "min_score": min_score}
        kept, lowered = soft_nms_bev(upright, scores, 0.0, **rule)
    else:
        kept = nms_bev(upright, scores, threshold)
        kept = kept[scores[kept] >= min_score]
        lowered = scores[kept]
    dets[: len(kept)] = torch.cat([boxes[kept], lowered[:, None]], dim=1)
    return kept


def _roi_align(
    input: Tensor,
    rois: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    import torchvision

    if pool_mode != AVERAGE:
        raise NotImplementedError('dp_kernels has no stand-in for roi_align with pool_mode="max"')
    size = aligned_height, aligned_width
    return torchvision.ops.roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned)


def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **options: Any
) -> None:
    fill(output, _roi_align(input, rois, **options))


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **options: Any,
) -> None:
    """torchvision's backward is private. The op is linear, so any input leads autograd to it."""
    with torch.enable_grad():
        input = grad_input.detach().requires_grad_()
        output = _roi_align(input, rois.detach(), **options)
    fill(grad_input, torch.autograd.grad(output, input, grad)[0])
