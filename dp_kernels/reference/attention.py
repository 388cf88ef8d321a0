"""Reference attention in plain PyTorch, which stores the whole score matrix."""

import torch
from torch import Tensor

from dp_kernels._core.dropout import gain_of, kept_weights, new_seed


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_lengths: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    weights, v = weights_and_values(q, k, v, scale, key_lengths, mask)
    if dropout:
        kept = kept_weights(new_seed(q.device), weights.shape, dropout)
        weights = weights.masked_fill(~kept, 0) * gain_of(dropout)
    return weights @ v


def weights_and_values(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    key_lengths: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the softmax's weights, and v with zeros from `key_lengths` on."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if key_lengths is None and mask is None:
        return (q @ k.mT * scale).softmax(-1), v
    visible = torch.ones((1, 1, 1, k.shape[2]), dtype=torch.bool, device=k.device)
    if key_lengths is not None:
        visible = torch.arange(k.shape[2], device=k.device) < key_lengths[:, None, None, None]
        k = k.masked_fill(~visible.mT, 0)
        v = v.masked_fill(~visible.mT, 0)
    scores = q @ k.mT * scale
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        visible = visible & (mask != -torch.inf)
        scores = scores + mask
    sees_nothing = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(sees_nothing, 0)
    return scores.softmax(-1).masked_fill(sees_nothing, 0).to(v.dtype), v


def window_attention(qkv: Tensor, heads: int, window: int) -> Tensor:
    def attend_in_window(part: Tensor) -> Tensor:
        q, k, v = part.flatten(2).unflatten(1, (3, heads, part.shape[1] // 3 // heads)).mT.unbind(1)
        return attention(q, k, v).mT.flatten(1, 2).unflatten(2, part.shape[2:])

    rows = [
        [attend_in_window(part) for part in row.split(window, 3)] for row in qkv.split(window, 2)
    ]
    return torch.cat([torch.cat(row, dim=3) for row in rows], dim=2)
