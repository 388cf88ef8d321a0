"""The two depth heads. Their uncertainties are log-variances."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.detectors.roi.rois import SIDE, Rois, pooled_head
from diffpillars.nn.bca import BCA, WIDTH, GlobalTokens
from diffpillars.nn.layers import LinearFP32, dense_head
from diffpillars.nn.losses import laplace_nll, masked_mean
from diffpillars.structures.geometry import KITTI_FOCAL


class Estimate(NamedTuple):
    """A predicted value with its uncertainty."""

    mean: Tensor
    log_variance: Tensor

    def __add__(self, other: "Estimate") -> "Estimate":  # type: ignore[override]
        """The sum of independent quantities."""
        return Estimate(self.mean + other.mean, self.log_variance.logaddexp(other.log_variance))

    @property
    def confidence(self) -> Tensor:
        return (-(self.log_variance / 2).exp()).exp()

    def loss(self, truth: Tensor, counted: Tensor) -> Tensor:
        return masked_mean(laplace_nll(self.mean - truth, self.log_variance), counted)


class Context(nn.Module):
    """BCA over objects of `inputs` channels, with the layers that make the scene's tokens."""

    def __init__(self, inputs: int, config: RoiConfig) -> None:
        super().__init__()
        self.tokens = GlobalTokens(config.backbone.widths[-1])
        self.bca = BCA(inputs)

    def forward(self, objects: Tensor, rois: Rois) -> Tensor:
        objects = objects.unflatten(0, rois.heights.shape)
        return self.bca(objects, rois.slots.counts, self.tokens(rois.coarse)).flatten(0, 1)


def _restoring(width: int, config: RoiConfig) -> nn.Linear:
    """The layer from BCA's width back to its input's. As a residual branch, it starts at zero."""
    layer = nn.Linear(WIDTH, width)
    if config.residual_bca:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer


class ProjectedOutput(NamedTuple):
    center: Estimate  # [B, N]

    def estimate(self) -> tuple[Tensor, Tensor]:
        """The depth and its confidence, each ``[B, N]``."""
        return self.center.mean, self.center.confidence


class ProjectedDepth(nn.Module):
    """GUPNet's head: focal length × 3D height / 2D height, plus a learned bias."""

    def __init__(self, channels: int, config: RoiConfig) -> None:
        super().__init__()
        self.pool = pooled_head(channels, config)
        self.context = Context(config.head_width, config) if config.bca else None
        is_residual = config.bca and config.residual_bca
        self.restore = _restoring(config.head_width, config) if is_residual else None
        self.bias = LinearFP32(WIDTH if config.bca and not is_residual else config.head_width, 2)

    def objects(self, rois: Rois) -> Tensor:
        """Each object's feature vector, which is BCA's input."""
        return self.pool(rois.features)

    def forward(self, rois: Rois, height: Estimate) -> ProjectedOutput:
        x = self.objects(rois)
        if self.context:
            attended = self.context(x, rois)
            x = x + self.restore(attended) if self.restore else attended
        bias, log_variance = self.bias(x).unflatten(0, rois.heights.shape).unbind(-1)
        per_metre = rois.depth_per_metre
        pinhole = Estimate(per_metre * height.mean, height.log_variance + 2 * per_metre.log())
        return ProjectedOutput(pinhole + Estimate(1 / (bias.sigmoid() + 1e-6) - 1, log_variance))


class DecoupledOutput(NamedTuple):
    visual: Estimate  # [B, N, 7, 7]: to the surface that each cell of the RoI shows
    attribute: Estimate  # from there to the centre

    def estimate(self) -> tuple[Tensor, Tensor]:
        """The depth and its confidence, as means over the RoI's cells, weighted by confidence."""
        center = self.visual + self.attribute
        weights = (-(center.log_variance / 2).clamp(max=80).exp()).flatten(2).softmax(dim=-1)
        depth = (weights * center.mean.flatten(2)).sum(-1)
        confidence = (weights * center.confidence.flatten(2)).sum(-1)
        return depth, confidence


class DecoupledDepth(nn.Module):
    """DID-M3D's head. Visual depth is learned per unit of `Rois.zooms`, so it ignores a zoom."""

    def __init__(self, channels: int, config: RoiConfig) -> None:
        super().__init__()
        self.is_residual = config.residual_bca
        flat = channels * SIDE**2
        usual = config.usual_depth
        if config.release_coding:
            usual *= KITTI_FOCAL / config.image_size[0]

        def head(bias: float) -> nn.Module:
            return dense_head(channels, config.head_width, 1, nn.LeakyReLU(), bias)

        self.visual = head(-math.log(usual))
        self.visual_log_variance = head(0)
        self.attribute = head(0)
        self.attribute_log_variance = head(0)
        self.context = Context(flat, config) if config.bca else None
        self.restore = _restoring(flat, config) if config.bca else None

    def objects(self, rois: Rois) -> Tensor:
        """Each object's feature vector, which is BCA's input."""
        return rois.features.movedim(1, -1).flatten(1)

    def forward(self, rois: Rois, height: Estimate) -> DecoupledOutput:
        def read(head: nn.Module, features: Tensor) -> Tensor:
            return head(features)[..., 0].unflatten(0, rois.heights.shape)

        plain = rois.features
        attended = plain
        if self.context and self.restore:
            attended = self.restore(self.context(self.objects(rois), rois))
            attended = attended.unflatten(1, (SIDE, SIDE, -1)).movedim(-1, 1)
            if self.is_residual:
                attended = plain + attended
        zoom = rois.zooms[..., None, None]
        return DecoupledOutput(
            Estimate(
                zoom * torch.exp(-read(self.visual, plain)), read(self.visual_log_variance, plain)
            ),
            Estimate(read(self.attribute, attended), read(self.attribute_log_variance, attended)),
        )
