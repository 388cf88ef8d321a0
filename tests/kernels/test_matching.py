import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dp_kernels import Candidates, Role, match_detections


def match_afresh(overlaps, truths, detections, scores, threshold, by_score=False):
    """The (truth, detection) pairs that one run of the devkit's matching makes."""
    free = [j for j, role in enumerate(detections) if role and scores[j] >= threshold]
    pairs = []
    for i in np.flatnonzero(truths):
        close = [j for j in free if overlaps[i, j] > 0]
        counted = [j for j in close if detections[j] == Role.COUNTED]
        if close:
            best = max(counted, key=overlaps[i].__getitem__, default=close[0])
            pairs.append((i, max(close, key=scores.__getitem__) if by_score else best))
            free.remove(pairs[-1][1])
    hits = [(i, j) for i, j in pairs if truths[i] == detections[j] == Role.COUNTED]
    return hits, [j for j in free if detections[j] == Role.COUNTED]


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.integers(0, 9), st.integers(0, 12), st.floats(0.05, 0.9))
def test_every_threshold_is_a_fresh_matching(seed, rows, columns, density):
    rng = np.random.default_rng(seed)
    overlaps = rng.integers(1, 4, (rows, columns)) * (rng.random((rows, columns)) < density)
    truths, detections = (rng.choice(3, n, p=[0.1, 0.2, 0.7]) for n in (rows, columns))
    scores, forgiven = rng.integers(-2, 4, columns), rng.random(columns) < 0.2
    similarity, at = rng.random((rows, columns)), overlaps.nonzero()
    got = match_detections(
        Candidates(*at, overlaps[at]),
        truths,
        detections,
        scores,
        similarity=similarity[at],
        forgiven=forgiven,
    )
    assert got.scores.tolist() == sorted(set(scores[detections > 0]), reverse=True)
    for threshold, *tally in zip(*got[:4], strict=True):
        hits, false = match_afresh(overlaps, truths, detections, scores, threshold)
        want = len(hits), sum(not forgiven[j] for j in false), sum(similarity[hit] for hit in hits)
        assert tally == pytest.approx(want)
    hits, _ = match_afresh(overlaps, truths, detections, scores, -np.inf, by_score=True)
    assert got.leading_scores.tolist() == sorted((scores[j] for _, j in hits), reverse=True)


@pytest.mark.parametrize(
    ("pairs", "scores", "says"),
    [
        (([0], [2], [1]), [1, 1], "out of range"),
        (([-1], [0], [1]), [1, 1], "out of range"),
        (([1, 0], [0, 0], [1, 1]), [1, 1], "sorted"),
        (([0, 1], [0], [1, 1]), [1, 1], "one length"),
        (([0], [0], [1]), [1, 1, 1], "one length"),
        (([0], [0], [1]), [1, np.nan], "NaN"),
        (([0], [0], [1]), [[1, 1]], "one axis"),
    ],
)
def test_arrays_that_disagree(pairs, scores, says):
    with pytest.raises(ValueError, match=says):
        match_detections(Candidates(*map(np.array, pairs)), np.full(2, 2), np.full(2, 2), scores)


@pytest.mark.parametrize("roles", [[3], [True], [1.5]])
def test_unknown_roles(roles):
    with pytest.raises(ValueError, match="Role values"):
        match_detections(Candidates([0], [0], [1]), np.array(roles), np.array([2]), np.ones(1))
