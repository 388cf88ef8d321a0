"""Matches detections to true objects as KITTI's evaluator does, in C++ on NumPy arrays."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dp_kernels._matching import match


class Role(IntEnum):
    ABSENT = 0
    """Takes no part."""
    NEUTRAL = 1
    """Can be matched, but is never a hit, a miss or a false positive."""
    COUNTED = 2


class Candidates(NamedTuple):
    """The pairs that overlap enough to match, sorted by truth and then by detection."""

    truth: np.ndarray
    detection: np.ndarray
    overlap: np.ndarray


class Tallies(NamedTuple):
    """What the detections that score at least each of the distinct, falling `scores` achieve."""

    scores: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    similarity: np.ndarray
    """Summed over the true positives."""
    leading_scores: np.ndarray
    """The true positives' scores, falling, when truths choose by score. KITTI takes its thresholds
    from these."""


def match_detections(
    candidates: Candidates,
    truth_roles: np.ndarray,
    detection_roles: np.ndarray,
    scores: np.ndarray,
    *,
    similarity: np.ndarray | None = None,
    forgiven: np.ndarray | None = None,
) -> Tallies:
    """Counts true and false positives at every score threshold.

    Each truth in turn claims the free counted detection that it overlaps most, or failing that
    its first free neutral one. Ties go to the earlier detection. All frames go in one call, their
    truths and detections numbered throughout.

    Args:
        truth_roles: a `Role` for each truth.
        detection_roles: a `Role` for each detection.
        scores: one for each detection.
        similarity: one for each candidate pair; 1 by default.
        forgiven: marks the detections that are not false positives if they stay unclaimed.
    """
    scores = np.asarray(scores, dtype=np.float64)
    if scores.ndim != 1:
        raise ValueError(f"match_detections: scores must have one axis, got {list(scores.shape)}")
    for roles in map(np.asarray, (truth_roles, detection_roles)):
        if roles.dtype == bool or not np.isin(roles, list(Role)).all():
            raise ValueError(f"match_detections: roles must be Role values, got {np.unique(roles)}")
    if similarity is None:
        similarity = np.ones(len(candidates.overlap))
    if forgiven is None:
        forgiven = np.zeros(len(scores), dtype=bool)
    changes, leading = match(
        *candidates, similarity, truth_roles, detection_roles, scores, forgiven
    )
    present = np.flatnonzero(detection_roles)
    order = present[np.argsort(-scores[present])]
    falling = scores[order]
    ends = np.flatnonzero(falling != np.append(falling[1:], np.nan)[: len(falling)])
    hits, false, similar = changes[order].cumsum(axis=0)[ends].T
    return Tallies(
        falling[ends], hits.astype(int), false.astype(int), similar, falling[leading[order]]
    )
