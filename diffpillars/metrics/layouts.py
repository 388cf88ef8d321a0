"""Whether sampled layouts are possible, like a training set's, and not copies of it."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import dp_kernels
from diffpillars.structures import Scene
from diffpillars.structures.geometry import rotate_z

SIZE_EDGES = 0.63, 0.77, 1.26, 1.54  # CLEVR's two sides, 0.7 and 1.4, each within a tenth


class Comparison(NamedTuple):
    """Two samples' distance, from 0 to 1, and the p-value of their having one distribution."""

    distance: float
    p: float


class _Layouts(NamedTuple):
    """The values of a sample of scenes that `compare_layouts` tests."""

    counts: list[int]
    classes: list[str]
    size_bins: list[int]
    x: np.ndarray
    y: np.ndarray
    spacings: np.ndarray


def interpenetrates(scene: Scene, round_classes: Collection[str], kept: int = 0) -> bool:
    """Whether two footprints overlap. Those of `round_classes` are discs, and the rest rectangles.

    A small object under a sphere's overhang therefore counts, though the two may not touch. The
    first `kept` objects may overlap each other.
    """
    boxes = scene.boxes
    is_round = torch.tensor([label in round_classes for label in scene.labels], dtype=torch.bool)
    radii = (boxes[:, 3:5].mean(dim=1) / 2).where(is_round, 0)
    halves = (boxes[:, 3:5] / 2).where(~is_round[:, None], 0)
    # [i, j]: the centre of j in the frame of i. A disc is a point with a radius.
    centers = rotate_z(boxes[None, :, :2] - boxes[:, None, :2], -boxes[:, None, 6])
    reaches = (centers.abs() - halves[:, None]).clamp(min=0).norm(dim=-1) < radii + radii[:, None]
    rectangles = ~is_round & ~is_round[:, None] & (dp_kernels.box_iou_bev(boxes, boxes) > 0)
    overlaps = (reaches & is_round | rectangles).fill_diagonal_(False)
    overlaps[:kept, :kept] = False
    return bool(overlaps.any())


def compare_layouts(sampled: Sequence[Scene], real: Sequence[Scene]) -> dict[str, Comparison]:
    """Two-sample tests of the objects' counts, classes, sizes, places and spacing.

    Counts, classes and sizes take a chi-squared test, and their distance is the total variation.
    Sizes are the mean side, in the bins of `SIZE_EDGES`. x, y and the spacing take a
    Kolmogorov-Smirnov test. The spacing is the least distance between two centres in a scene.
    """
    first = _describe(sampled)
    second = _describe(real)
    return {
        "counts": _categories(first.counts, second.counts),
        "classes": _categories(first.classes, second.classes),
        "sizes": _categories(first.size_bins, second.size_bins),
        "x": compare_values(first.x, second.x),
        "y": compare_values(first.y, second.y),
        "spacing": compare_values(first.spacings, second.spacings),
    }


def compare_values(first: np.ndarray, second: np.ndarray) -> Comparison:
    """The two-sample Kolmogorov-Smirnov test."""
    from scipy import stats  # slow to import

    result = stats.ks_2samp(first, second, method="asymp")
    return Comparison(float(result.statistic), float(result.pvalue))


def nearest_layouts(scenes: Sequence[Scene], known: Sequence[Scene]) -> Tensor:
    """``[len(scenes)]``: each layout's distance to the nearest known one with as many objects.

    The distance is Hausdorff's, between the objects' (x, y, dx). Known layouts also count when
    they are turned by a multiple of 90°. It is infinite where no known layout has that count.
    """
    points = [scene.boxes[:, [0, 1, 3]] for scene in known]
    turns = torch.arange(4)[:, None, None] * torch.pi / 2
    turned = {}
    for count in {*map(len, points)} - {0}:
        same = torch.stack([x for x in points if len(x) == count])
        turned[count] = rotate_z(same.expand(4, -1, -1, -1), turns).flatten(0, 1)
    nearest = torch.full((len(scenes),), torch.inf)
    for i, scene in enumerate(scenes):
        count = len(scene.objects)
        if count in turned:
            others = turned[count]
            gaps = torch.cdist(scene.boxes[:, [0, 1, 3]], others.transpose(0, 1).flatten(0, 1))
            gaps = gaps.view(count, count, -1)
            nearest[i] = gaps.amin(0).maximum(gaps.amin(1)).amax(0).min()
    return nearest


def _describe(scenes: Sequence[Scene]) -> _Layouts:
    boxes = torch.cat([scene.boxes for scene in scenes]).numpy()
    spacings = [torch.pdist(scene.boxes[:, :2]).min() for scene in scenes if len(scene.objects) > 1]
    return _Layouts(
        counts=[len(scene.objects) for scene in scenes],
        classes=[name for scene in scenes for name in scene.labels],
        size_bins=np.digitize(boxes[:, 3:6].mean(1), SIZE_EDGES).tolist(),
        x=boxes[:, 0],
        y=boxes[:, 1],
        spacings=np.array(spacings),
    )


def _categories(first: Sequence[Hashable], second: Sequence[Hashable]) -> Comparison:
    from scipy import stats  # slow to import

    counts = Counter(first), Counter(second)
    table = np.array([[each[key] for key in counts[0] + counts[1]] for each in counts])
    shares = table / table.sum(axis=1, keepdims=True)
    distance = np.abs(shares[0] - shares[1]).sum() / 2
    return Comparison(float(distance), float(stats.chi2_contingency(table).pvalue))
