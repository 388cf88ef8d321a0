"""The stride, the padding and the dilation of a deformable convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor

Pair = int | Sequence[int]  # one number for both axes, or one for the rows and one for the columns


def pair(value: Pair) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value, value)


def is_planar(images: Tensor) -> bool:
    """Whether results should be contiguous. Otherwise they have their channels last, as these."""
    return images.is_contiguous() or not images.permute(0, 2, 3, 1).is_contiguous()


def tap_pixels(
    offset_shape: torch.Size, weight_shape: torch.Size, window: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the row ``[K, Ho, 1]`` and the column ``[K, 1, Wo]`` that each tap reads unshifted.

    `window` has the stride, the padding and the dilation, each for the rows and then the columns.
    """
    stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x = window
    across = weight_shape[3]
    taps = torch.arange(weight_shape[2] * across, device=device)[:, None, None]
    rows = torch.arange(offset_shape[2], device=device)[:, None]
    columns = torch.arange(offset_shape[3], device=device)
    return (
        rows * stride_y - padding_y + taps // across * dilation_y,
        columns * stride_x - padding_x + taps % across * dilation_x,
    )
