"""Matches detections to ground-truth objects as KITTI's evaluator does, in C++ on NumPy arrays."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dp_kernels._matching import match


class Role(IntEnum):
    """How a ground-truth object or a detection takes part in the matching."""

    ABSENT = 0
    """It is left out, as an object of another class is."""
    NEUTRAL = 1
    """It can be matched, but is never a true positive, a miss or a false positive."""
    COUNTED = 2
    """It is matched and counted."""


class Candidates(NamedTuple):
    """The pairs that overlap enough to match, as arrays ``[P]``.

    `truth` and `detection` are indices. The pairs must be sorted by `truth` and then by
    `detection`.
    """

    truth: np.ndarray
    detection: np.ndarray
    overlap: np.ndarray


class Tallies(NamedTuple):
    """The counts at each score threshold. The thresholds `scores` are distinct and descending."""

    scores: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    similarity: np.ndarray
    """The sum of the true positives' similarities."""
    leading_scores: np.ndarray
    """The descending scores of the true positives, when each ground-truth object takes its
    highest-scoring candidate. KITTI chooses its score thresholds from these."""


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

    Each ground-truth object in turn takes the unmatched `COUNTED` detection that it overlaps most
    or, if there is none, its first unmatched `NEUTRAL` one. Ties go to the earlier detection. Pass
    all frames in one call, with their objects and detections numbered consecutively.

    Args:
        truth_roles: a `Role` for each ground-truth object.
        detection_roles: a `Role` for each detection.
        scores: one for each detection.
        similarity: one for each candidate pair; 1 by default.
        forgiven: a boolean for each detection. If true, it is not a false positive when it stays
            unmatched, as in KITTI's DontCare regions.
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
    # The last detection of each run of equal scores.
    ends = np.flatnonzero(falling != np.append(falling[1:], np.nan)[: len(falling)])
    true_positives, false_positives, similarities = changes[order].cumsum(axis=0)[ends].T
    return Tallies(
        falling[ends],
        true_positives.astype(int),
        false_positives.astype(int),
        similarities,
        falling[leading[order]],
    )
