"""Loss terms that several models share."""

import math

import torch
from torch import Tensor


def mean_over(values: Tensor, counted: Tensor) -> Tensor:
    """Over the rows that `counted` marks, and all their further axes. Without any it is 0."""
    counted = counted[(..., *[None] * (values.dim() - counted.dim()))].expand_as(values)
    return values.where(counted, 0).sum() / counted.sum().clamp(min=1)


def laplace(error: Tensor, log_variance: Tensor) -> Tensor:
    return math.sqrt(2) * error.abs() * torch.exp(-log_variance / 2) + log_variance / 2
