"""A picture's tone curve: how its brightness, tint, contrast and gamma differ from CLEVR's.

A curve has five parameters, which are all logarithms, and all 0 for CLEVR's own tones: the gain at
the floor's grey, the further gains of red and of blue, the contrast there, and the gamma.
"""

import torch
from torch import Tensor

FLOOR_GRAY = 0.45  # in sRGB


def toned(images: Tensor, curves: Tensor) -> Tensor:
    """Images ``[..., 3, H, W]`` in CLEVR's tones, after the curves ``[..., 5]``."""
    floor, contrast, gamma = _parts(curves)
    change = ((images.clamp(min=0) / FLOOR_GRAY) ** gamma - 1) / gamma
    return (floor * (1 + contrast * change)).clamp(0, 1)


def untoned(images: Tensor, curves: Tensor) -> Tensor:
    """The inverse of `toned`."""
    floor, contrast, gamma = _parts(curves)
    change = (images / floor - 1) / contrast
    return (FLOOR_GRAY * (1 + gamma * change).clamp(min=0) ** (1 / gamma)).clamp(max=1)


def _parts(curves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the floor's grey becomes in each channel, the contrast and the gamma."""
    gain, red, blue, contrast, gamma = curves.exp()[..., None, None].split(1, dim=-3)
    floor = FLOOR_GRAY * gain * torch.cat([red, torch.ones_like(red), blue], dim=-3)
    return floor, contrast, gamma
