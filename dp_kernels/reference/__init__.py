"""The specification: every op in plain PyTorch, with the same signature and any float type."""

from dp_kernels.reference.attend import attention
from dp_kernels.reference.boxes import batched_nms_3d, box_iou_3d, box_iou_bev
from dp_kernels.reference.lift import bev_collapse, frustum_to_bev, frustum_to_voxel
from dp_kernels.reference.raster import rasterize_pillars

__all__ = [
    "attention",
    "batched_nms_3d",
    "bev_collapse",
    "box_iou_3d",
    "box_iou_bev",
    "frustum_to_bev",
    "frustum_to_voxel",
    "rasterize_pillars",
]
