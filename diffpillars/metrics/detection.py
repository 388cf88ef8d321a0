"""Average precision: the steps that every data set shares, and AP over scenes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.errors import InputError, with_value
from diffpillars.structures import Scene
from dp_kernels import Candidates, Role, Tallies, match_detections

RECALL_POSITIONS = 40
_PAIRS_AT_ONCE = 2**18

Overlap = Callable[[Tensor, Tensor], Tensor]


def class_overlaps(
    classes: Mapping[str, Any] | Sequence[str], iou: float | None = None
) -> list[tuple[str, float | None]]:
    """Each name in ``{"Bus": 0.5}`` or ``["Bus=0.5"]``, with its overlap or else with `iou`."""
    if iou is not None and not _is_overlap(iou):
        raise InputError(f"--iou must be from 0 to below 1, got {iou!r}")
    entries: list[tuple[str, Any]] = []
    if isinstance(classes, Mapping):
        entries += classes.items()
    else:
        for text in classes.split() if isinstance(classes, str) else classes:
            name, equals, value = text.partition("=")
            entries.append((name, value if equals else None))
    for name, value in entries:
        if value is not None and not _is_overlap(value):
            example = with_value("--classes", ["Sedan=0.7", "Bus=0.5"])
            raise InputError(
                f"the overlap of {name} must be from 0 to below 1, as in {example}, got {value!r}"
            )
    return [(name, iou if value is None else float(value)) for name, value in entries]


def _is_overlap(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return 0 <= float(value) < 1
    return False


def overlapping_pairs(
    true_frames: np.ndarray,
    true_boxes: Tensor,
    found_frames: np.ndarray,
    found_boxes: Tensor,
    overlap: Overlap,
) -> Candidates:
    """The pairs of a true and a found box in one frame that overlap. Frames must be sorted."""
    first = found_frames.searchsorted(true_frames)
    counts = found_frames.searchsorted(true_frames, side="right") - first
    ends = counts.cumsum()
    truths = []
    detections = []
    overlaps = []
    for start in range(0, max(counts.sum(), 1), _PAIRS_AT_ONCE):
        pairs = np.arange(start, min(start + _PAIRS_AT_ONCE, counts.sum()))
        truth = ends.searchsorted(pairs, side="right")
        found = pairs - (ends - counts - first)[truth]
        values = overlap(true_boxes[truth], found_boxes[found]).numpy()
        truths.append(truth[values > 0])
        detections.append(found[values > 0])
        overlaps.append(values[values > 0])
    return Candidates(np.concatenate(truths), np.concatenate(detections), np.concatenate(overlaps))


def above(pairs: Candidates, min_overlap: float) -> Candidates:
    return Candidates(*(array[pairs.overlap > min_overlap] for array in pairs))


def interpolated_precision(
    tallies: Tallies, gains: np.ndarray, at: np.ndarray, length: int
) -> np.ndarray:
    """Precision at the score thresholds `at`, each raised to the highest at any later threshold.

    `gains` is the numerator: true positives, or their summed orientation similarity. The result
    has `length` entries, and those past the last threshold are zero.
    """
    ratios = np.zeros(length)
    ratios[: len(at)] = gains[at] / (tallies.true_positives + tallies.false_positives)[at].clip(1)
    return np.maximum.accumulate(ratios[::-1])[::-1]


def devkit_thresholds(tallies: Tallies, objects: int) -> np.ndarray:
    """The index into `tallies` of the score threshold that KITTI's devkit takes for each recall."""
    recall = np.arange(1, len(tallies.leading_scores) + 1) / max(objects, 1)
    ranks = []
    start = 0
    sought = 0.0
    while start < len(recall):
        next_is_nearer = recall[start + 1 :] - sought < sought - recall[start:-1]
        ranks.append(start + int(next_is_nearer.sum()))
        start = ranks[-1] + 1
        # Adding up, as the devkit does, decides exact ties as it does.
        sought += 1 / RECALL_POSITIONS
    return (-tallies.scores).searchsorted(-tallies.leading_scores[np.array(ranks, dtype=int)])


def average_precision(
    predicted: Sequence[Scene],
    true: Sequence[Scene],
    label: str,
    iou: Callable[..., Tensor],
    min_iou: float,
    by_rank: bool = False,
    ignored: Sequence[bool] = (),
) -> float:
    """AP of one class, in percent: the mean of the best precision at recall 1/40, 2/40, ... 1.

    The matching is KITTI's. `ignored` has a flag for every true object, in order. Such an object
    need not be found, and finding it is no false positive.

    With `by_rank`, the recall positions are chosen as KITTI's devkit does. That keeps a perfect
    detector below 100 on fewer than 41 objects, and forgives a few misses among many. By default
    they follow the recall reached.
    """
    if len(predicted) != len(true):
        raise ValueError(f"got {len(predicted)} predicted scenes for {len(true)} true ones")
    true_frames, objects, _ = _of_class(true, label)
    frames, boxes, scores = _of_class(predicted, label)
    pairs = overlapping_pairs(true_frames, objects, frames, boxes, partial(iou, aligned=True))
    truths = np.full(len(objects), Role.COUNTED)
    detections = np.full(len(boxes), Role.COUNTED)
    if any(ignored):
        labels = np.array([name for scene in true for name in scene.labels])
        truths[np.array(ignored)[labels == label]] = Role.NEUTRAL
    count = int((truths == Role.COUNTED).sum())
    tallies = match_detections(above(pairs, min_iou), truths, detections, scores)

    hits = tallies.true_positives
    if by_rank:
        at = devkit_thresholds(tallies, count)
        precision = interpolated_precision(tallies, hits, at, RECALL_POSITIONS + 1)
        return 100 * float(precision[1:].mean())
    precision = interpolated_precision(tallies, hits, np.arange(len(hits)), len(hits) + 1)
    wanted = np.arange(1, RECALL_POSITIONS + 1) * count
    reached = (np.maximum.accumulate(hits) * RECALL_POSITIONS).searchsorted(wanted)
    return 100 * float(precision[reached].mean())


def _of_class(scenes: Sequence[Scene], label: str) -> tuple[np.ndarray, Tensor, np.ndarray]:
    """The frame numbers, boxes and scores of the objects with this label."""
    chosen = [(i, item) for i, s in enumerate(scenes) for item in s.objects if item.label == label]
    boxes = torch.tensor([item.box for _, item in chosen], dtype=torch.float64).view(-1, 7)
    return np.array([i for i, _ in chosen]), boxes, np.array([item.score for _, item in chosen])
