"""mmcv's NMS and RoI align of upright rectangles, on torchvision, which is slow to import."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.compat._stand_ins.buffers import fill

AVERAGE = 1  # mmcv's `pool_mode`


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """With an `offset` of 1, a rectangle includes its last row and column of pixels."""
    import torchvision

    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    if scores.dtype is not boxes.dtype:
        scores = scores.to(boxes.dtype)
    return torchvision.ops.nms(boxes, scores, iou_threshold)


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
