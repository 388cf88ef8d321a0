"""Attention over sequences and within windows."""

import torch
from torch import Tensor

from dp_kernels import reference
from dp_kernels._core.dropout import gain_of
from dp_kernels.reference.attention import weights_and_values


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    scale: float,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, None]:
    """The runtime makes dropout's draws. A Dropout node would be optimised away."""
    lengths = None if key_lengths is None else key_lengths.long()
    weights, v = weights_and_values(q, k, v, scale, lengths, mask)
    if dropout:
        weights = weights.masked_fill(torch.rand_like(weights) < dropout, 0) * gain_of(dropout)
    return weights @ v, None


def window_attention(qkv: Tensor, heads: int, window: int) -> tuple[Tensor, None]:
    """Attends in all windows as one batch, so the graph suits a map of any size.

    Each window is a sequence that lists its pixels by rows. Those at the borders are shorter, and
    `key_lengths` hides the rest of their sequences.
    """
    batch, channels, height, width = qkv.shape
    tall = torch.sym_min(window, height)
    wide = torch.sym_min(window, width)
    tops = torch.arange(0, height, window, device=qkv.device)[:, None, None]
    lefts = torch.arange(0, width, window, device=qkv.device)[:, None]
    rows = (height - tops).clamp(max=window)
    columns = (width - lefts).clamp(max=window)
    token = torch.arange(tall * wide, device=qkv.device)
    pixels = (tops + token // columns).clamp(max=height - 1) * width + lefts + token % columns

    tokens = qkv.flatten(2).mT[:, pixels.flatten(0, 1)].flatten(0, 1)
    q, k, v = tokens.unflatten(2, (3, heads, channels // 3 // heads)).permute(2, 0, 3, 1, 4)
    lengths = (rows * columns).flatten().repeat(batch)
    result = reference.attention(q, k, v, key_lengths=lengths).transpose(1, 2)

    y = torch.arange(height, device=qkv.device)[:, None]
    x = torch.arange(width, device=qkv.device)
    sample = torch.arange(batch, device=qkv.device)[:, None, None]
    sequence = (sample * tops.shape[0] + y // window) * lefts.shape[0] + x // window
    position = y % window * columns[x // window, 0] + x % window
    return result[sequence, position].flatten(3).movedim(3, 1), None
