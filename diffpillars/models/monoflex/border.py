"""The ring of cells along the border of an image that lies in a padded input.

A window is the image's 2D box in the input, from its first pixel to its last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from diffpillars.nn.backbones import STRIDE


class Ring(NamedTuple):
    """The border's cells: down the left, along the bottom, up the right, and back along the top.

    It goes round again until it has as many entries as the whole map's border would.
    """

    indices: Tensor  # [B, K], into the flattened map
    is_first_lap: Tensor  # [B, K]


def cell_range(windows: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last cell within each window, each ``[B, 1, 2]`` as (column, row)."""
    first, last = (windows[:, None] / STRIDE).chunk(2, dim=-1)
    return first.ceil(), last.floor().maximum(first.ceil())


def ring(windows: Tensor, height: int, width: int) -> Ring:
    """For a map of this many cells."""
    first, last = cell_range(windows)
    (left, top), (right, bottom) = first.long().unbind(-1), last.long().unbind(-1)
    left, top = left.clamp(0, width - 1), top.clamp(0, height - 1)
    across, down = right.clamp(max=width - 1) - left, bottom.clamp(max=height - 1) - top
    steps = torch.arange(2 * (height + width), device=windows.device)
    length = (2 * (across + down)).clamp(min=1)
    along = steps % length

    def walked(start: Tensor | int, side: Tensor) -> Tensor:
        return (along - start).clamp(min=0).minimum(side)

    rows = top + walked(0, down) - walked(down + across, down)
    columns = left + walked(down, across) - walked(2 * down + across, across)
    return Ring(rows * width + columns, steps < length)
