"""The specification: each op of `backends()` in plain PyTorch, with the same signature."""

from dp_kernels.reference.aggregation import deformable_aggregation
from dp_kernels.reference.attention import attention, window_attention
from dp_kernels.reference.boxes import (
    box_diou_3d,
    box_giou_3d,
    box_intersection_3d,
    box_intersection_bev,
    box_iou_3d,
    box_iou_bev,
)
from dp_kernels.reference.deform_conv import deform_conv2d
from dp_kernels.reference.deformable import deformable_attention
from dp_kernels.reference.lift import bev_collapse, frustum_to_bev, frustum_to_voxel
from dp_kernels.reference.mesh import rasterize_meshes
from dp_kernels.reference.nms import (
    batched_nms_3d,
    batched_nms_bev,
    batched_nms_center,
    batched_nms_circle,
    nms_3d,
    nms_bev,
    nms_center,
    nms_circle,
)
from dp_kernels.reference.norm import group_norm, group_norm_silu
from dp_kernels.reference.occupancy import cast_rays
from dp_kernels.reference.oriented import oriented_box_iou
from dp_kernels.reference.points import (
    points_in_boxes,
    points_in_oriented_boxes,
    points_to_boxes,
    points_to_oriented_boxes,
)
from dp_kernels.reference.pool import bev_pool, frustum_cells
from dp_kernels.reference.raster import rasterize_pillars
from dp_kernels.reference.soft_nms import (
    batched_soft_nms_3d,
    batched_soft_nms_bev,
    soft_nms_3d,
    soft_nms_bev,
)
from dp_kernels.reference.trace import trace_scenes, trace_surfaces

__all__ = [
    "attention",
    "batched_nms_3d",
    "batched_nms_bev",
    "batched_nms_center",
    "batched_nms_circle",
    "batched_soft_nms_3d",
    "batched_soft_nms_bev",
    "bev_collapse",
    "bev_pool",
    "box_diou_3d",
    "box_giou_3d",
    "box_intersection_3d",
    "box_intersection_bev",
    "box_iou_3d",
    "box_iou_bev",
    "cast_rays",
    "deform_conv2d",
    "deformable_aggregation",
    "deformable_attention",
    "frustum_cells",
    "frustum_to_bev",
    "frustum_to_voxel",
    "group_norm",
    "group_norm_silu",
    "nms_3d",
    "nms_bev",
    "nms_center",
    "nms_circle",
    "oriented_box_iou",
    "points_in_boxes",
    "points_in_oriented_boxes",
    "points_to_boxes",
    "points_to_oriented_boxes",
    "rasterize_meshes",
    "rasterize_pillars",
    "soft_nms_3d",
    "soft_nms_bev",
    "trace_scenes",
    "trace_surfaces",
    "window_attention",
]
