"""The kernels in standard torch operators, which `torch.onnx.export` traces in their place.

Each function has the name and the arguments of its kernel. It calls `dp_kernels.reference` wherever
that exports and is affordable. A result that only a backward pass needs is returned as None.
"""

from collections.abc import Callable
from typing import Any

from dp_kernels._core.internals import is_exporting as is_exporting
from dp_kernels.onnx import attention, boxes, deformable, lift, nms, norm, pool

FORMS: dict[str, Callable[..., Any]] = {
    "aligned_iou": boxes.aligned_iou,
    "attention": attention.attention,
    "bev_collapse": lift.bev_collapse,
    "bev_pool": pool.bev_pool,
    "deform_conv2d": deformable.deform_conv2d,
    "deformable_aggregation": deformable.deformable_aggregation,
    "deformable_attention": deformable.deformable_attention,
    "frustum_cells": pool.frustum_cells,
    "frustum_to_bev": lift.frustum_to_bev,
    "frustum_to_voxel": lift.frustum_to_voxel,
    "group_norm": norm.group_norm,
    "locate_points": boxes.locate_points,
    "nms_by_center": nms.nms_by_center,
    "nms_by_circle": nms.nms_by_circle,
    "nms_by_overlap": nms.nms_by_overlap,
    "oriented_iou": boxes.oriented_iou,
    "pairwise_iou": boxes.pairwise_iou,
    "soft_nms": nms.soft_nms,
    "window_attention": attention.window_attention,
}


def run(op: str, kernel: str, *args: Any) -> Any:
    """Runs the ONNX form of the kernel that the public `op` calls, or raises if it has none."""
    if kernel not in FORMS:
        raise NotImplementedError(
            f"{op}: cannot be exported to ONNX; call it outside the model that you export"
        )
    return FORMS[kernel](*args)
