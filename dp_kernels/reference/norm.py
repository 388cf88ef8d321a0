"""Reference group normalisation, modulation and SiLU, as separate PyTorch operations."""

import torch
from torch import Tensor
from torch.nn import functional as F


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, *, eps: float = 1e-5
) -> Tensor:
    if weight is None and bias is not None:  # torch 2.11 cannot differentiate a bias alone
        weight = torch.ones_like(bias)
    return F.group_norm(x, groups, weight, bias, eps)


def group_norm_silu(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    y, shape = group_norm(x, groups, weight, bias, eps=eps), x.shape[:2] + (1,) * (x.dim() - 2)
    if scale is not None:
        y = y * (1 + scale.view(shape))
    if shift is not None:
        y = y + shift.view(shape)
    return F.silu(y)
