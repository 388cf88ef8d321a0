"""Scales and shifts a batch on the device, in a way that exports for images of any size.

Sizes, scales and pixels are float64 (u, v) tensors.
"""

import torch
from torch import Tensor

from diffpillars.images import Size


def sides_of(images: Tensor) -> Tensor:
    """The width and the height of a batch ``[B, 3, H, W]``."""
    sides = images.shape[3], images.shape[2]
    return torch.stack([images.new_full((), side, dtype=torch.float64) for side in sides])


def resampled(
    images: Tensor, size: Size, scale: Tensor, shift: Tensor, first: Tensor, last: Tensor
) -> Tensor:
    """Images of this size, in which each given pixel p lies at scale·p + shift.

    The pixels outside `first` to `last` are black.
    """
    across = _cubic_weights(images.shape[3], size.width, scale[0], shift[0], first[0], last[0])
    down = _cubic_weights(images.shape[2], size.height, scale[1], shift[1], first[1], last[1])
    return (down.to(images.dtype) @ images @ across.to(images.dtype).T).clamp(0, 1)


def moved_projections(projections: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Projections ``[B, 3, 4]`` that give scale·p + shift where these give the pixel p."""
    rows, depth = projections.split([2, 1], dim=1)
    rows = scale[:, None] * rows + shift[:, None] * depth
    return torch.cat([rows.to(depth.dtype), depth], dim=1)


def _cubic_weights(
    source_count: int, target_count: int, scale: Tensor, shift: Tensor, first: Tensor, last: Tensor
) -> Tensor:
    """The share of each of the image's pixels in each of the input's, along one axis.

    This is Keys' cubic with a = −0.5, widened against aliasing, as in `images.resize`. At a scale
    of 1 it only moves the pixels. A matrix exports where an antialiased resize to a varying size is
    not portable.
    """
    targets = torch.arange(target_count, device=scale.device).double()[:, None]
    sources = torch.arange(source_count, device=scale.device).double() * scale + shift
    spacing = scale.clamp(min=1)  # of the coarser pixels, in the input's
    t = ((targets - sources) / spacing).abs().float().clamp(max=2)
    weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, -0.5 * (t - 1) * (t - 2) ** 2)
    is_shown = (targets >= first) & (targets <= last)
    return (weights / weights.sum(dim=1, keepdim=True)).where(is_shown, 0)
