"""Native PyTorch kernels for camera-based 3D detection.

A box is ``[x, y, z, dx, dy, dz, yaw]``: its centre, z up, ``dx`` along the heading, and yaw in
radians counter-clockwise from +x. A ``projection`` maps a world point to (u·w, v·w, w), where w is
metric depth and pixel centres lie at integer (u, v). The tensors' device chooses the kernel.
"""

from dp_kernels import convert, reference
from dp_kernels._core.gpus import gpu_obstacle
from dp_kernels._core.verify import OpCheck, check_ops
from dp_kernels.aggregation import deformable_aggregation
from dp_kernels.attention import attention, window_attention
from dp_kernels.boxes import (
    box_diou_3d,
    box_giou_3d,
    box_intersection_3d,
    box_intersection_bev,
    box_iou_3d,
    box_iou_bev,
)
from dp_kernels.deform_conv import DeformConv2d, deform_conv2d
from dp_kernels.deformable import deformable_attention
from dp_kernels.lift import bev_collapse, frustum_to_bev, frustum_to_voxel
from dp_kernels.matching import Candidates, Role, Tallies, match_detections
from dp_kernels.mesh import rasterize_meshes
from dp_kernels.modules import BEVPool, DeformableAttention, FrustumToBEV, feature_projection
from dp_kernels.multihead import MultiheadAttention
from dp_kernels.nms import (
    batched_nms_3d,
    batched_nms_bev,
    batched_nms_center,
    batched_nms_circle,
    nms_3d,
    nms_bev,
    nms_center,
    nms_circle,
)
from dp_kernels.norm import group_norm, group_norm_silu
from dp_kernels.occupancy import cast_rays
from dp_kernels.ops import backends
from dp_kernels.oriented import oriented_box_iou
from dp_kernels.points import (
    points_in_boxes,
    points_in_oriented_boxes,
    points_to_boxes,
    points_to_oriented_boxes,
)
from dp_kernels.pool import bev_pool, frustum_cells
from dp_kernels.raster import rasterize_pillars
from dp_kernels.soft_nms import batched_soft_nms_3d, batched_soft_nms_bev, soft_nms_3d, soft_nms_bev
from dp_kernels.structures import (
    DepthBins,
    Ground,
    Lamps,
    Materials,
    MeshRaster,
    Raster,
    RayHits,
    Shapes,
    Surfaces,
    VoxelGrid,
)
from dp_kernels.trace import trace_scenes, trace_surfaces
from dp_kernels.tuning.search import Trial, Tuned, tune
from dp_kernels.tuning.tables import tuned_choices

__all__ = [
    "BEVPool",
    "Candidates",
    "DeformConv2d",
    "DeformableAttention",
    "DepthBins",
    "FrustumToBEV",
    "Ground",
    "Lamps",
    "Materials",
    "MeshRaster",
    "MultiheadAttention",
    "OpCheck",
    "Raster",
    "RayHits",
    "Role",
    "Shapes",
    "Surfaces",
    "Tallies",
    "Trial",
    "Tuned",
    "VoxelGrid",
    "attention",
    "backends",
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
    "check_ops",
    "convert",
    "deform_conv2d",
    "deformable_aggregation",
    "deformable_attention",
    "feature_projection",
    "frustum_cells",
    "frustum_to_bev",
    "frustum_to_voxel",
    "gpu_obstacle",
    "group_norm",
    "group_norm_silu",
    "match_detections",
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
    "reference",
    "soft_nms_3d",
    "soft_nms_bev",
    "trace_scenes",
    "trace_surfaces",
    "tune",
    "tuned_choices",
    "window_attention",
]
