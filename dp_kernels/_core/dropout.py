"""Defines which weights attention's dropout keeps. The CPU's and the GPU's kernels follow it.

A call takes one seed from torch's generator. Its tokens are counted by sample, then by head, with
the queries before the keys, and token i gets number i of the seed's SplitMix64 sequence (Steele et
al., OOPSLA 2014). The numbers of a query and a key are joined by exclusive or. The draw of their
weight is the low half of that, times the high half made odd, as a signed 32-bit integer.

So a draw costs one multiplication, and a backward pass needs only the seed to repeat it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

INCREMENT = 0x9E3779B97F4A7C15
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def new_seed(device: torch.device) -> Tensor:
    """Returns a seed that stays on its device, so that each replay of a CUDA graph draws anew."""
    return torch.randint(2**62, (1,), device=device)


def threshold_of(rate: float) -> int:
    """Returns the least draw whose weight is kept."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def gain_of(rate: float) -> float:
    """Returns the factor on the weights that are kept."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def kept_weights(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Returns whether each weight of ``[B, heads, N, M]`` is kept."""
    batch, heads, queries, keys = shape
    counter = torch.arange(batch * heads * (queries + keys), device=seed.device)
    numbers = _split_mix(seed, counter).view(batch, heads, queries + keys)
    joined = numbers[..., :queries, None] ^ numbers[..., None, queries:]
    draws = (joined * (joined >> 32 | 1)) << 32 >> 32
    return draws >= threshold_of(rate)


def _split_mix(seed: Tensor, counter: Tensor) -> Tensor:
    """Works in int64, whose products wrap around as those of unsigned integers do."""
    x = seed + counter * (INCREMENT - 2**64)
    x = _fold(x, 30) * (MULTIPLIERS[0] - 2**64)
    x = _fold(x, 27) * (MULTIPLIERS[1] - 2**64)
    return _fold(x, 31)


def _fold(x: Tensor, bits: int) -> Tensor:
    """Returns ``x ^ (x >> bits)``, with zeros shifted in."""
    return x ^ ((x >> bits) & (2 ** (64 - bits) - 1))
