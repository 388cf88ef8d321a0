"""MonoFlex's loss terms. An L1 error is summed over coordinates, and averaged over objects."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.monoflex import coding
from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.models.detectors.monoflex.heads import KEYPOINTS, HeadOutputs
from diffpillars.models.detectors.monoflex.targets import Targets, keypoints_3d, projected
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.heatmaps import heatmap_loss
from diffpillars.nn.losses import giou_loss, masked_mean
from diffpillars.runtime.constants import constant
from diffpillars.structures import Batch, geometry

WEIGHTS = {  # any other term's is 1
    "offset": 0.5,
    "outside_offset": 0.1,
    "keypoint_depths": 0.2,
    "fused_depth": 0.2,
    "corners": 0.2,
}
BIN_REACH = math.radians(60)  # from a bin's centre, so that neighbours overlap


def loss_terms(
    heatmap: Tensor, out: HeadOutputs, true: Targets, batch: Batch, config: MonoFlexConfig
) -> dict[str, Tensor]:
    """The weighted terms, for the heatmap's logits and the heads' outputs at the true cells."""
    exists = true.exists
    given = batch.instances.boxes
    found, depths = coding.decode(out, true.cells, true.labels, batch.projections, config)
    corners = keypoints_3d(config.nearest_pose(given, found[..., 6], true.labels))
    keypoints = out.keypoints.unflatten(-1, (KEYPOINTS, 2)) + true.cells[:, :, None]
    keypoint_errors, is_seen = _keypoint_errors(keypoints, true.labels, batch, config)
    is_line_seen = torch.logical_or(*coding.line_ends(is_seen)) & exists[..., None]
    edges, middle = is_line_seen.split([4, 1], dim=-1)
    is_visible = torch.cat([edges, edges, middle, middle], dim=-1)
    is_valid = coding.line_groups(is_line_seen.float()) == 1

    offset = _l1(out.offset, true.offset)
    errors = (depths.values - true.depth[..., None]).abs()
    precisions = (-depths.log_sigmas).exp()
    nll = errors * precisions + depths.log_sigmas
    is_in_box = exists & (true.sides >= 0).all(dim=-1)
    terms = {
        "heatmap": heatmap_loss(heatmap, true.heatmap(heatmap.shape)),
        "box_2d": masked_mean(giou_loss(out.box_2d.relu(), true.sides.relu()), is_in_box),
        "offset": masked_mean(offset, exists & ~true.is_outside),
        "outside_offset": masked_mean(offset.log1p(), true.is_outside),
        "size": masked_mean(_l1(found[..., 3:6], given[..., 3:6]), exists),
        "heading": _heading_loss(out.heading, true, batch, config),
        "keypoints": masked_mean(keypoint_errors, is_visible),
        "depth": masked_mean(nll[..., 0], exists),
        # A group that leaves the image only learns that it is uncertain.
        "keypoint_depths": masked_mean(nll[..., 1:], is_valid)
        + masked_mean((errors.detach() * precisions)[..., 1:], exists[..., None] & ~is_valid),
        "fused_depth": masked_mean((depths.fused()[0] - true.depth).abs(), exists),
        "corners": masked_mean(_l1(keypoints_3d(found), corners)[..., :8], exists),
    }
    return {name: WEIGHTS.get(name, 1) * term for name, term in terms.items()}


def _l1(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs().sum(dim=-1)


def _keypoint_errors(
    keypoints: Tensor, labels: Tensor, batch: Batch, config: MonoFlexConfig
) -> tuple[Tensor, Tensor]:
    """Each keypoint's error ``[B, N, 10]``, and whether the true one is in the image.

    Of the poses in which a symmetric object looks the same, the one that fits best is the true one.
    """
    boxes = batch.instances.boxes
    period = math.tau / config.per_class("symmetry", labels).clamp(min=1)
    poses = [
        config.nearest_pose(boxes, boxes[..., 6] + i * period, labels)
        for i in range(max(1, *config.symmetry))
    ]
    pixels, _, is_seen = projected(torch.stack([keypoints_3d(x) for x in poses], dim=2), batch)
    errors = _l1(keypoints[:, :, None], pixels / STRIDE)
    best = errors.sum(dim=-1, keepdim=True).argmin(dim=2, keepdim=True)
    return errors.take_along_dim(best, dim=2)[:, :, 0], is_seen.take_along_dim(best, dim=2)[:, :, 0]


def _heading_loss(heading: Tensor, true: Targets, batch: Batch, config: MonoFlexConfig) -> Tensor:
    """MultiBin's loss on α times the class's symmetry. A round class has none."""
    boxes = batch.instances.boxes
    symmetry = config.per_class("symmetry", true.labels)
    alpha = coding.facing_yaw(boxes[..., :3], batch.projections, config) - boxes[..., 6]
    centers = constant(coding.BIN_CENTERS, boxes.device)
    residuals = geometry.wrapped((alpha * symmetry)[..., None] - centers)
    has_heading = true.exists & (symmetry > 0)
    is_near = residuals.abs() < BIN_REACH
    logits, pairs = coding.split_heading(heading)
    bin_loss = F.binary_cross_entropy_with_logits(
        logits[..., 1] - logits[..., 0], is_near.float(), reduction="none"
    )
    errors = _l1(F.normalize(pairs, dim=-1), torch.stack([residuals.sin(), residuals.cos()], -1))
    return masked_mean(bin_loss, has_heading) + masked_mean(
        errors, has_heading[..., None] & is_near
    )
