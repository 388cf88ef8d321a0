"""Reference attention in plain PyTorch, which stores the whole score matrix."""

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
        return (q @ k.transpose(-2, -1) * scale).softmax(-1) @ v
    ignored = (torch.arange(k.shape[2], device=k.device) >= key_lengths[:, None])[:, None, :, None]
    scores = q @ k.masked_fill(ignored, 0).mT * scale
    scores = scores.masked_fill(ignored.mT, torch.finfo(scores.dtype).min)
    return scores.softmax(-1) @ v.masked_fill(ignored, 0)


def window_attention(qkv: Tensor, heads: int, window: int) -> Tensor:
    def attend_in_window(part: Tensor) -> Tensor:
        q, k, v = part.flatten(2).unflatten(1, (3, heads, part.shape[1] // 3 // heads)).mT.unbind(1)
        return attention(q, k, v).mT.flatten(1, 2).unflatten(2, part.shape[2:])

    rows = [
        [attend_in_window(part) for part in row.split(window, 3)] for row in qkv.split(window, 2)
    ]
    return torch.cat([torch.cat(row, dim=3) for row in rows], dim=2)
