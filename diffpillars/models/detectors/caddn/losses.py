"""CaDDN's losses: SECOND's three for the anchors, and a focal one for each pixel's depth."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.caddn.anchors import Anchors, Targets
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.losses import sigmoid_focal_loss
from dp_kernels import DepthBins

WEIGHTS = {"focal": 1.0, "box": 2.0, "direction": 0.2, "depth": 3.0}
ALPHA = 0.25
GAMMA = 2
BOX_BETA = 1 / 9
FOREGROUND_WEIGHT = 13


def anchor_losses(
    logits: Tensor, residuals: Tensor, directions: Tensor, true: Targets, anchors: Anchors
) -> dict[str, Tensor]:
    """The class, box and direction losses of the anchors.

    Each term is divided by an image's positive anchors, and then averaged over the images.
    """
    classes = F.one_hot(anchors.labels, logits.shape[2]) * true.is_positive[..., None]
    focal = sigmoid_focal_loss(logits, classes.float(), ALPHA, GAMMA).sum(dim=-1)
    errors = residuals - true.residuals
    symmetry = anchors.symmetry
    rate = symmetry.clamp(min=2)[:, None] / 2  # the sine is zero at each heading that looks alike
    errors = torch.cat([errors[..., :6], (rate * errors[..., 6:]).sin() / rate], dim=-1)
    box = F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=BOX_BETA, reduction="none")
    direction = F.cross_entropy(directions.mT, true.direction, reduction="none")
    terms = {
        "focal": focal * true.is_counted,
        "box": box.sum(dim=-1) * true.is_positive,
        "direction": direction * (true.is_positive & (symmetry == 1)),
    }
    positives = true.is_positive.sum(dim=1).clamp(min=1)
    return {name: (term.sum(dim=1) / positives).mean() for name, term in terms.items()}


def depth_bins(depth: Tensor, bins: DepthBins) -> Tensor:
    """The bin that starts at or before each depth, and `bins.count` for one out of range."""
    near = bins.near
    far = bins.far
    count = bins.count
    share = (depth - near) / (far - near)
    if bins.spacing == "lid":
        index = (0.25 + count * (count + 1) * share.clamp(min=0)).sqrt() - 0.5
    elif bins.spacing == "sid":
        index = count * (depth.log1p() - math.log1p(near)) / (math.log1p(far) - math.log1p(near))
    else:
        index = count * share
    return index.floor().long().clamp(0, count - 1).where((depth >= near) & (depth < far), count)


def depth_loss(logits: Tensor, depth: Tensor, boxes_2d: Tensor, bins: DepthBins) -> Tensor:
    """The mean focal loss of the cells whose depth is known. Those within a 2D box weigh more."""
    first, last = (boxes_2d / STRIDE).chunk(2, dim=-1)

    def within(axis: int, count: int) -> Tensor:
        cells = torch.arange(count, device=depth.device)
        low = first[..., axis, None]
        high = last[..., axis, None]
        return ((cells >= low.floor()) & (cells <= high.ceil()) & (high > low)).float()

    is_foreground = within(1, depth.shape[1]).mT @ within(0, depth.shape[2]) > 0
    log_p = logits.float().log_softmax(dim=1).gather(1, depth_bins(depth, bins)[:, None])[:, 0]
    focal = -ALPHA * (1 - log_p.exp()) ** GAMMA * log_p
    weights = (depth > 0) * torch.where(is_foreground, FOREGROUND_WEIGHT, 1)
    return (focal * weights).sum() / (depth > 0).sum().clamp(min=1)
