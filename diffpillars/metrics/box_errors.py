"""The errors of boxes' positions, sizes and headings, which improve before AP does."""

import math
from collections.abc import Sequence
from statistics import fmean

from diffpillars.structures import Scene, SceneObject
from diffpillars.structures.scene import Box

ERRORS = "position_error", "size_error", "heading_error"


def nearest_pairs(found: Scene, true: Sequence[SceneObject], label: str) -> list[tuple[Box, Box]]:
    """Pairs each found box of a class, by falling score, with the nearest true one that is free.

    Their centres must be closer than the true box's diagonal is long, so they need not overlap.
    """
    free = [item.box for item in true if item.label == label]
    candidates = [item for item in found.objects if item.label == label]
    pairs = []
    for item in sorted(candidates, key=lambda item: -item.score):
        distances = [(math.dist(item.box[:3], box[:3]), box) for box in free]
        near = [(distance, box) for distance, box in distances if distance < math.hypot(*box[3:6])]
        if near:
            _, nearest = min(near)
            free.remove(nearest)
            pairs.append((item.box, nearest))
    return pairs


def mean_errors(pairs: Sequence[tuple[Box, Box]], symmetry: int) -> dict[str, float | None]:
    """The distance of the centres, the difference of a side, and that of the headings in degrees.

    `symmetry` headings look alike, and 0 stands for a round shape, which has no heading.
    """
    positions = []
    sizes = []
    headings = []
    for found, true in pairs:
        positions.append(math.dist(found[:3], true[:3]))
        sizes.append(fmean(abs(a - b) for a, b in zip(found[3:6], true[3:6], strict=True)))
        if symmetry:
            headings.append(abs(math.remainder(math.degrees(found[6] - true[6]), 360 / symmetry)))
    return dict(zip(ERRORS, map(mean_of_known, (positions, sizes, headings)), strict=True))


def mean_of_known(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
