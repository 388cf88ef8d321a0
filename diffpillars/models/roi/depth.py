"""The two depth heads. Their uncertainties are log-variances."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.models.roi.config import RoiConfig
from diffpillars.models.roi.rois import SIDE, Rois, pooling
from diffpillars.nn.bca import BCA, WIDTH, GlobalTokens
from diffpillars.nn.layers import Precise, dense_head
from diffpillars.nn.losses import laplace, mean_over


class Guess(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    def __add__(self, other: "Guess") -> "Guess":  # type: ignore[override]
        """The sum of independent quantities."""
        return Guess(self.mean + other.mean, self.log_variance.logaddexp(other.log_variance))

    @property
    def confidence(self) -> Tensor:
        return (-(self.log_variance / 2).exp()).exp()

    def loss(self, truth: Tensor, counted: Tensor) -> Tensor:
        return mean_over(laplace(self.mean - truth, self.log_variance), counted)


class Context(nn.Module):
    """BCA between `inputs` channels and its own width, with the scene's tokens."""

    def __init__(self, inputs: int, config: RoiConfig) -> None:
        super().__init__()
        self.tokens, self.bca = GlobalTokens(config.backbone.widths[-1]), BCA(inputs)

    def forward(self, objects: Tensor, rois: Rois) -> Tensor:
        objects = objects.unflatten(0, rois.heights.shape)
        return self.bca(objects, rois.slots.counts, self.tokens(rois.coarse)).flatten(0, 1)


class Projected(NamedTuple):
    center: Guess  # [B, N]

    def estimate(self) -> tuple[Tensor, Tensor]:
        return self.center.mean, self.center.confidence


class ProjectedDepth(nn.Module):
    """GUPNet's: the pinhole's depth for the object's two heights, plus a learned bias."""

    def __init__(self, channels: int, config: RoiConfig) -> None:
        super().__init__()
        self.pool = pooling(channels, config)
        self.context = Context(config.head_width, config) if config.bca else None
        self.bias = Precise(WIDTH if config.bca else config.head_width, 2)

    def objects(self, rois: Rois) -> Tensor:
        """What BCA reads."""
        return self.pool(rois.windows)

    def forward(self, rois: Rois, height: Guess) -> Projected:
        x = self.objects(rois)
        x = self.context(x, rois) if self.context else x
        bias, log_variance = self.bias(x).unflatten(0, rois.heights.shape).unbind(-1)
        per_metre = rois.focal / rois.heights.clamp(min=1)
        pinhole = Guess(per_metre * height.mean, height.log_variance + 2 * per_metre.log())
        return Projected(pinhole + Guess(1 / (bias.sigmoid() + 1e-6) - 1, log_variance))


class Decoupled(NamedTuple):
    visual: Guess  # [B, N, 7, 7]: to the surface that each place of the RoI shows
    attribute: Guess  # from there to the centre

    def estimate(self) -> tuple[Tensor, Tensor]:
        """The places' depths and confidences, averaged by their confidence."""
        center = self.visual + self.attribute
        weights = (-(center.log_variance / 2).clamp(max=80).exp()).flatten(2).softmax(dim=-1)
        depth, confidence = (
            (weights * x.flatten(2)).sum(-1) for x in (center.mean, center.confidence)
        )
        return depth, confidence


class DecoupledDepth(nn.Module):
    """DID-M3D's. Visual depth is learned per unit of focal length, so a zoom does not change it."""

    def __init__(self, channels: int, config: RoiConfig) -> None:
        super().__init__()
        self.width, flat = config.image_size[0], channels * SIDE**2
        self.visual, self.visual_doubt, self.attribute, self.attribute_doubt = (
            dense_head(channels, config.head_width, 1, nn.LeakyReLU(), bias)
            for bias in (-math.log(config.usual_depth), 0, 0, 0)
        )
        self.context = Context(flat, config) if config.bca else None
        self.restore = nn.Linear(WIDTH, flat) if config.bca else None

    def objects(self, rois: Rois) -> Tensor:
        """What BCA reads."""
        return rois.windows.movedim(1, -1).flatten(1)

    def forward(self, rois: Rois, height: Guess) -> Decoupled:
        def read(head: nn.Module, windows: Tensor) -> Tensor:
            return head(windows)[..., 0].unflatten(0, rois.heights.shape)

        plain = attended = rois.windows
        if self.context and self.restore:
            attended = self.restore(self.context(self.objects(rois), rois))
            attended = attended.unflatten(1, (SIDE, SIDE, -1)).movedim(-1, 1)
        zoom = rois.focal[..., None, None] / self.width
        return Decoupled(
            Guess(zoom * torch.exp(-read(self.visual, plain)), read(self.visual_doubt, plain)),
            Guess(read(self.attribute, attended), read(self.attribute_doubt, attended)),
        )
