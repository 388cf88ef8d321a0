"""Scores of generated images: the distance to real ones, an edit's locality, and objects found."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.errors import InputError
from diffpillars.runtime.seeding import preserving_random_state

KID_SUBSETS = 100


def kernel_distance(real: Tensor, generated: Tensor) -> tuple[float, float]:
    """torchmetrics' KID of features ``[N, C]``: its mean and deviation over random halves."""
    from torchmetrics.image.kid import KernelInceptionDistance  # slow to import

    if (count := min(len(real), len(generated))) < 4:
        raise InputError(f"KID needs at least 4 images of each kind, got {count}")
    with warnings.catch_warnings(), preserving_random_state():
        warnings.filterwarnings("ignore", "Metric `Kernel")  # that it keeps all the features
        metric = KernelInceptionDistance(nn.Identity(), KID_SUBSETS, count // 2)
        metric.update(real.cpu().double(), real=True)
        metric.update(generated.cpu().double(), real=False)
        torch.default_generator.manual_seed(0)
        mean, deviation = metric.compute()
    return float(mean), float(deviation)


class Locality(NamedTuple):
    locality: float | None  # the share of the change within the outlines, if anything changed
    outline_area: float  # their share of the image, which is what an even change would score
    change: float  # the mean absolute change of a pixel's colour, out of 1


def edit_locality(before: Tensor, after: Tensor, outlines: Tensor) -> Locality:
    """Pools the edits of images ``[B, 3, H, W]``, so an edit counts by how much it changes.

    `outlines` ``[B, H, W]`` marks the pixels within the moved object's old or new outline.
    """
    change = (after.double() - before.double()).abs().mean(dim=1)
    share = float((change * outlines).sum() / change.sum()) if change.any() else None
    return Locality(share, float(outlines.double().mean()), float(change.mean()))


def count_matches(found: Tensor, true: Tensor, reach: float) -> int:
    """How many `true` points ``[N, 2]`` can each get a `found` one of their own within `reach`."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    is_near = (torch.cdist(found, true) <= reach).numpy()
    return int(is_near[linear_sum_assignment(is_near, maximize=True)].sum())
