"""The loss terms of the RoI detectors."""

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.roi import coding
from diffpillars.models.detectors.roi.coding import BoxCode
from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.detectors.roi.depth import DecoupledOutput, ProjectedOutput
from diffpillars.models.detectors.roi.outputs import HeadOutputs
from diffpillars.models.detectors.roi.rois import roi_crops
from diffpillars.nn.gather import gather_rows
from diffpillars.nn.heatmaps import Slots, heatmap_loss
from diffpillars.nn.losses import masked_mean
from diffpillars.structures import Batch


def loss_terms(
    heatmap: Tensor, out: HeadOutputs, true: BoxCode, batch: Batch, config: RoiConfig
) -> dict[str, Tensor]:
    """The unweighted terms, for the heatmap's logits and the heads' outputs at the true cells."""
    slots = out.rois.slots
    exists = slots.exists
    terms = {
        "offset_2d": masked_mean((out.offset_2d - true.offset_2d).abs(), exists),
        "size_2d": masked_mean((out.size_2d - true.size_2d).abs(), exists),
        "offset_3d": masked_mean((out.offset_3d - true.offset_3d).abs(), exists),
        "heatmap": heatmap_loss(heatmap, coding.heatmap(slots, true.size_2d, heatmap.shape)),
    }
    bin_loss = F.cross_entropy(out.bins.mT, true.bin, reduction="none")
    residual = gather_rows(out.residuals, true.bin[..., None])[..., 0]
    terms["heading"] = masked_mean(bin_loss + (residual - true.residual).abs(), exists)
    size_errors = out.size_3d - true.size_3d
    if isinstance(out.depth, ProjectedOutput):
        footprint = masked_mean(size_errors[..., :2].abs(), exists)
        height = true.size_3d[..., 2] + config.per_class("sizes", slots.labels)[..., 2]
        terms["size_3d"] = (2 * footprint + out.height.loss(height, exists)) / 3
        terms["depth"] = out.depth.center.loss(true.depth, exists)
    else:
        terms["size_3d"] = masked_mean(size_errors.abs(), exists)
        terms["depth"] = _decoupled_loss(out.depth, slots, true, batch, config)
    return terms


def _decoupled_loss(
    output: DecoupledOutput, slots: Slots, true: BoxCode, batch: Batch, config: RoiConfig
) -> Tensor:
    """DID-M3D's three depth terms. A sparse depth map is averaged over its known pixels."""
    depth = config.true_depth(batch)
    boxes_2d = coding.decode_2d(slots, true.offset_2d, true.size_2d)
    sums, known = roi_crops(torch.stack([depth, depth > 0], dim=1), boxes_2d).unbind(2)
    surface = sums / known.clamp(min=1e-6)
    center = true.depth[..., None, None]
    is_own = (surface > 0) & ((center - surface).abs() < config.surface_reach)
    is_own &= slots.exists[..., None, None]
    return (
        output.visual.loss(surface, is_own)
        + output.attribute.loss(center - surface, is_own)
        + (output.visual + output.attribute).loss(center, slots.exists)
    )
