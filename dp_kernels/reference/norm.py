"""Reference group normalisation, modulation and SiLU, as separate PyTorch operations."""

import torch
from torch import Tensor
from torch.nn import functional as F


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    input_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if input_bias is not None:
        x = x + input_bias.to(x.dtype).view(x.shape[1:2] + (1,) * (x.dim() - 2))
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
    input_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    y = group_norm(x, groups, weight, bias, input_bias=input_bias, eps=eps)
    shape = x.shape[:2] + (1,) * (x.dim() - 2)
    if scale is not None:
        y = y * (1 + scale.view(shape))
    if shift is not None:
        y = y + shift.view(shape)
    return F.silu(y)
