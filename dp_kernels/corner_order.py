"""Tells a box whose corners are listed in the wrong order from one whose corners are inexact.

In any order, each corner of a box has another opposite it through the centre. How far they miss
that measures their noise. In the right order, each is also the centre plus or minus half of each
edge. The order is wrong if they miss that by far more than their noise.
"""

import torch
from torch import Tensor

from dp_kernels.checks import widened

NOISE_MARGIN = 8  # none of a million boxes with noisy or random corners comes within it by chance


def is_misordered(corners: Tensor, *, upright: bool = False) -> Tensor:
    """Returns which of ``[..., 8, 3]`` are a box, but do not go round one face and then another.

    If `upright`, those two faces must be the bottom and the top.
    """
    exact = corners.detach().to(widened(corners.dtype))
    offsets = exact - exact.mean(-2, keepdim=True)
    index = torch.arange(8, device=corners.device)
    signs = 2 * (torch.stack([(index + 1) // 2, index // 2, index // 4]) % 2)[..., None] - 1
    half_edges = (signs * offsets[..., None, :, :]).mean(-2)
    fitted = (signs * half_edges[..., None, :]).sum(-3)
    misfit = (offsets - fitted).abs().amax((-2, -1))
    if upright:
        sideways = half_edges[..., 2, :2].abs().amax(-1)
        misfit = misfit.maximum(sideways.where(sideways > half_edges[..., 2, 2].abs(), 0))

    asymmetry = (offsets[..., None, :] + offsets[..., None, :, :]).abs().amax(-1).amin(-1).amax(-1)
    # Rounding can leave the corners symmetric, so the asymmetry alone would not excuse it.
    precision = max(torch.finfo(corners.dtype).eps, torch.finfo(torch.float32).eps)
    rounding = 4 * precision * exact.abs().amax((-2, -1))
    thickness = half_edges.abs().amax(-1).amin(-1)
    return misfit > (NOISE_MARGIN * asymmetry).maximum(rounding).maximum(thickness / 4)
