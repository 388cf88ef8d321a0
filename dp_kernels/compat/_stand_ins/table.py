"""The modules that we stand in for, and their functions."""

from collections.abc import Iterable, Mapping
from typing import Any

from dp_kernels.compat._stand_ins import (
    boxes,
    convolution,
    flash,
    focal,
    pooling,
    regions,
    sampling,
)


def _named(*functions: Any) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


def _not_compiled() -> str:
    return "none (dp_kernels stands in)"


MMCV = _named(
    boxes.box_iou_rotated,
    boxes.nms_rotated,
    boxes.points_in_boxes_all_forward,
    boxes.points_in_boxes_cpu_forward,
    boxes.points_in_boxes_part_forward,
    convolution.deform_conv_backward_input,
    convolution.deform_conv_backward_parameters,
    convolution.deform_conv_forward,
    convolution.modulated_deform_conv_backward,
    convolution.modulated_deform_conv_forward,
    focal.sigmoid_focal_loss_backward,
    focal.sigmoid_focal_loss_forward,
    regions.nms,
    regions.roi_align_backward,
    regions.roi_align_forward,
    regions.softnms,
    sampling.ms_deform_attn_backward,
    sampling.ms_deform_attn_forward,
) | {
    "get_compiler_version": _not_compiled,
    "get_compiling_cuda_version": _not_compiled,
    "iou3d_boxes_overlap_bev_forward": boxes.overlap_bev,
    "iou3d_nms3d_forward": boxes.nms3d_forward,
    "iou3d_nms3d_normal_forward": boxes.nms3d_normal_forward,
}
FLASH = (
    _named(flash.flash_attn_func, flash.flash_attn_kvpacked_func, flash.flash_attn_qkvpacked_func)
    | flash.joined_forms("flash_attn_unpadded", aligns_ends=False)
    | flash.joined_forms("flash_attn_varlen", aligns_ends=True)
)
KITTI_OVERLAPS = (
    "kitti_utils.rotate_iou",  # mmdetection3d's
    "kitti_object_eval_python.rotate_iou",  # OpenPCDet's
    "kitti_eval_python.rotate_iou",  # MonoDETR's
)
# Extensions for point clouds, which these projects import even for a model that sees only images.
IMPORTED_ONLY = (
    "ingroup_inds_cuda",
    "nearest_assign_ext",
    "pointnet2_batch_cuda",
    "pointnet2_stack_cuda",
    "roipoint_pool3d_cuda",
    "voxel.voxel_layer",
)

# Each key is the end of a module's name, since a project may keep an extension in any package.
MODULES: dict[str, Mapping[str, Any]] = {
    "mmcv._ext": MMCV,
    "MultiScaleDeformableAttention": {
        "ms_deform_attn_forward": sampling.ms_deform_attn_forward,
        "ms_deform_attn_backward": sampling.ms_deform_attn_gradients,
    },
    "deformable_aggregation_ext": _named(
        sampling.deformable_aggregation_forward, sampling.deformable_aggregation_backward
    ),
    "iou3d_nms_cuda": {
        "boxes_aligned_overlap_bev_gpu": boxes.paired_overlap_bev,
        "boxes_iou_bev_cpu": boxes.iou_bev,
        "boxes_iou_bev_gpu": boxes.iou_bev,
        "boxes_overlap_bev_gpu": boxes.overlap_bev,
        "nms_gpu": boxes.nms_sorted,
        "nms_normal_gpu": boxes.nms_sorted_normal,
        "paired_boxes_overlap_bev_gpu": boxes.paired_overlap_bev,
    },
    "roiaware_pool3d_cuda": _named(boxes.points_in_boxes_cpu, boxes.points_in_boxes_gpu),
    "pcdet.version": {"__version__": "0+unbuilt"},  # which OpenPCDet's build would write
    "bev_pool_v2_ext": _named(pooling.bev_pool_v2_forward, pooling.bev_pool_v2_backward),
    "bev_pool_ext": _named(
        pooling.bev_pool_backward,
        pooling.bev_pool_forward,
        pooling.bev_sum_pool_backward,
        pooling.bev_sum_pool_forward,
    ),
    "voxel_pooling_train_ext": _named(pooling.voxel_pooling_train_forward_wrapper),
    "voxel_pooling_inference_ext": _named(pooling.voxel_pooling_inference_forward_wrapper),
    **dict.fromkeys(KITTI_OVERLAPS, _named(boxes.rotate_iou_gpu_eval)),
    **dict.fromkeys(IMPORTED_ONLY, _named()),
}
# These are matched by their whole names.
FLASH_MODULES: dict[str, Mapping[str, Any]] = {
    "flash_attn": FLASH,
    "flash_attn.flash_attn_interface": FLASH,
    "flash_attn.bert_padding": _named(flash.index_first_axis, flash.pad_input, flash.unpad_input),
}


def ends_with(module: str, endings: Iterable[str]) -> str | None:
    """Returns the first ending that makes up the last parts of the module's name."""
    for ending in endings:
        if f".{module}".endswith(f".{ending}"):
            return ending
    return None


def functions_of(module: str) -> Mapping[str, Any] | None:
    """Returns the contents of the module's stand-in, or None if we have none for it."""
    ending = ends_with(module, MODULES)
    return MODULES[ending] if ending else FLASH_MODULES.get(module)
