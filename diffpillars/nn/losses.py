"""Loss terms that several models share."""

import math
from typing import Any

import torch
from torch import Tensor

from diffpillars.nn.gather import unsqueezed_like


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """The mean over the entries whose leading axes `counted` marks, or 0 if it marks none."""
    counted = unsqueezed_like(counted, values).expand_as(values)
    return values.where(counted, 0).sum() / counted.sum().clamp(min=1)


def sigmoid_focal_loss(logits: Tensor, targets: Tensor, *args: Any, **options: Any) -> Tensor:
    """RetinaNet's focal loss, from torchvision, which is slow to import."""
    from torchvision import ops

    return ops.sigmoid_focal_loss(logits, targets, *args, **options)


def laplace_nll(error: Tensor, log_variance: Tensor) -> Tensor:
    """The negative log-likelihood of an error under a Laplace distribution, less a constant."""
    return math.sqrt(2) * error.abs() * torch.exp(-log_variance / 2) + log_variance / 2


def giou_loss(sides: Tensor, true: Tensor) -> Tensor:
    """1 − GIoU of two 2D boxes, each given as the distances ``[..., 4]`` from one point in both."""

    def area(sides: Tensor) -> Tensor:
        width, height = (sides[..., :2] + sides[..., 2:]).unbind(-1)
        return width * height

    intersection = area(sides.minimum(true))
    enclosing = area(sides.maximum(true)).clamp(min=1e-6)
    union = (area(sides) + area(true) - intersection).clamp(min=1e-6)
    return 2 - intersection / union - union / enclosing
