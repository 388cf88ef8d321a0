"""FCOS's three loss terms, DD3D's disentangled corner loss, and its confidence."""

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.dd3d import coding
from diffpillars.models.detectors.dd3d.assignment import assign
from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.models.detectors.dd3d.network import HeadOutputs
from diffpillars.nn.gather import gather_rows
from diffpillars.nn.losses import giou_loss, masked_mean, sigmoid_focal_loss
from diffpillars.structures import Batch

CORNER_WEIGHT = 2
CORNER_BETA = 0.05


def loss_terms(out: HeadOutputs, batch: Batch, config: DD3DConfig) -> dict[str, Tensor]:
    """The weighted terms, for the outputs at all the locations of the pyramid."""
    positives = assign(batch, config)
    rows = torch.arange(len(batch.images), device=batch.images.device)[:, None]
    labels = gather_rows(batch.instances.labels, positives.matched_idxs).clamp(min=0)
    boxes = gather_rows(batch.instances.boxes, positives.matched_idxs)
    at_class = rows, positives.indices, labels
    exists = positives.exists
    centerness = positives.centerness

    def central_mean(values: Tensor) -> Tensor:
        return (values * centerness).sum() / centerness.sum().clamp(min=1e-6)

    classes = torch.zeros_like(out.logits).index_put_(at_class, exists.float())
    sides = gather_rows(out.sides, positives.indices)
    centerness_logits = gather_rows(out.centerness, positives.indices)
    errors = F.binary_cross_entropy_with_logits(centerness_logits, centerness, reduction="none")
    terms = {
        "class": sigmoid_focal_loss(out.logits, classes).sum() / exists.sum().clamp(min=1),
        "box_2d": central_mean(giou_loss(sides, positives.sides)),
        "centerness": masked_mean(errors, exists),
    }

    codes = out.codes[at_class]
    found, confidence = coding.decode(codes, positives.points, labels, batch.projections, config)
    true = coding.encode(config.nearest_pose(boxes, found.yaw, labels), batch.projections)
    corners = true.corners()
    for name, group in found._asdict().items():
        mixed = true._replace(**{name: group}).corners()
        errors = F.smooth_l1_loss(mixed, corners, reduction="none", beta=CORNER_BETA)
        terms[name] = CORNER_WEIGHT * central_mean(errors.mean(dim=(2, 3)))
    quality = (-(found.corners().detach() - corners).abs().mean(dim=(2, 3))).exp()
    errors = F.binary_cross_entropy_with_logits(confidence, quality, reduction="none")
    return terms | {"confidence": central_mean(errors)}
