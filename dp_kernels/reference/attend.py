"""Attention with the whole score matrix written out."""

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if key_lengths is None:
        return (q @ k.mT * scale).softmax(-1) @ v
    ignored = (torch.arange(k.shape[2], device=k.device) >= key_lengths[:, None])[:, None, :, None]
    scores = q @ k.masked_fill(ignored, 0).mT * scale
    scores = scores.masked_fill(ignored.mT, torch.finfo(scores.dtype).min)
    return scores.softmax(-1) @ v.masked_fill(ignored, 0)
