"""Average precision over 40 recall positions. Every true object counts."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from diffpillars.geometry import Scene

RECALL_POSITIONS = 40

Overlap = Callable[[Tensor, Tensor], Tensor]


def average_precision(
    predicted: Sequence[Scene], true: Sequence[Scene], label: str, overlap: Overlap, min_iou: float
) -> float:
    """AP of one class, in percent: the mean of the best precision at recall 1/40, 2/40, ... 1."""
    outcomes: list[tuple[float, bool]] = []
    for found, truth in zip(predicted, true, strict=True):
        outcomes += _matches(found, truth, label, overlap, min_iou)
    objects = sum(scene.labels.count(label) for scene in true)
    if not outcomes or not objects:
        return 0.0

    scores, correct = np.array(sorted(outcomes, reverse=True)).T
    # A threshold cannot separate equal scores, so the curve has one point for each score.
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))
    hits = correct.cumsum()[ends]
    reached = hits * RECALL_POSITIONS >= np.arange(1, RECALL_POSITIONS + 1)[:, None] * objects
    return 100 * float((reached * hits / (ends + 1)).max(axis=1).mean())


def _matches(
    found: Scene, truth: Scene, label: str, overlap: Overlap, min_iou: float
) -> list[tuple[float, bool]]:
    """By falling score, each detection takes the free true box that it overlaps most."""
    ious = overlap(found.boxes, truth.boxes).numpy()
    free = [j for j, name in enumerate(truth.labels) if name == label]
    outcomes = []
    for i, item in sorted(enumerate(found.objects), key=lambda pair: -pair[1].score):
        if item.label == label:
            close = [(ious[i, j], j) for j in free if ious[i, j] >= min_iou]
            if close:
                free.remove(max(close)[1])
            outcomes.append((item.score, bool(close)))
    return outcomes
