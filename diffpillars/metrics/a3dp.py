"""A3DP, as ApolloScape's toolkit and BAAM's evaluator each compute it.

It is COCO's average precision, for matches that must pass in shape, translation and rotation.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffpillars.structures import Instances
from diffpillars.structures.meshes import rotation_matrices

Similarity = Callable[[Instances, int, int], float]  # of detection i's shape and a true car id's

MAX_DETECTIONS = 100
RECALLS = np.linspace(0, 1, 101)
LOOSE = "c0"
STRICT_LEVEL = 5
STRICT = f"c{STRICT_LEVEL}"
AREA_RANGES = {"s": (0, 64**2), "m": (64**2, 192**2), "l": (192**2, 1e10)}  # in pixels, as in COCO


def _levels(*ranges: tuple[float, float]) -> np.ndarray:
    """``[10, 3]``: each level's upper limits on the negated similarity, distance and angle."""
    return np.stack([np.linspace(*ends, 10) for ends in ((-0.5, -0.95), *ranges)], axis=1)


TOOLKIT = _levels((2.8, 0.1), (50, 5))
ABS = _levels((2.8, 0.1), (30, 3))
REL = _levels((0.1, 0.01), (30, 3))


class Pair(NamedTuple):
    """A true car that a detection may match."""

    truth: int  # the car's index
    errors: tuple[float, float, float]  # the negated similarity, the distance and the angle


class Frame(NamedTuple):
    """One image under one variant, with its detections by falling score."""

    scores: np.ndarray
    areas: np.ndarray
    true_areas: np.ndarray
    pairs: list[list[Pair]]  # for each detection, those that pass the loosest level

    def matches(self, level: Sequence[float], ignored: np.ndarray) -> np.ndarray:
        """Each detection's true car, or -1. A later car wins only if no error of it is larger."""
        matched = np.full(len(self.scores), -1)
        taken = set()
        for detection, pairs in enumerate(self.pairs):
            if not pairs:
                continue
            for are_ignored in (False, True):  # a car that counts goes before one that does not
                limits = level
                for truth, errors in pairs:
                    is_free = truth not in taken and ignored[truth] == are_ignored
                    if is_free and all(a <= b for a, b in zip(errors, limits, strict=True)):
                        matched[detection] = truth
                        limits = errors
                if matched[detection] >= 0:
                    taken.add(matched[detection])
                    break
        return matched


@dataclass(frozen=True)
class SimilarityTable:
    """Shape similarities that are looked up by the detection's car id and the true one."""

    values: np.ndarray

    def __call__(self, found: Instances, index: int, true_id: int) -> float:
        return float(self.values[int(found.ids[index]), true_id])


class A3dp:
    """Matches each image's cars for BAAM's two variants, and for the toolkit's if it is given."""

    def __init__(self, baam: Similarity, toolkit: Similarity | None = None) -> None:
        self._variants = {"A3DP-Abs": (ABS, baam), "A3DP-Rel": (REL, baam)}
        if toolkit is not None:
            self._variants["toolkit"] = (TOOLKIT, toolkit)
        self._frames: dict[str, list[Frame]] = {name: [] for name in self._variants}

    def add(
        self, true: Instances, found: Instances, level: int = 0
    ) -> list[tuple[int, int, float, float]]:
        """Adds an image. Returns A3DP-Abs's matches at `level`: detection, car, metres, degrees."""
        order = found.scores.argsort(descending=True, stable=True)[:MAX_DETECTIONS]
        found = found.select(order)
        true_poses = true.poses.double()
        found_poses = found.poses.double()[:, None]
        products = rotation_matrices(found_poses[..., :3]) * rotation_matrices(true_poses[:, :3])
        traces = products.sum(dim=(2, 3))  # of the rotation from each true car to each found one
        degrees = ((traces - 1) / 2).clamp(-1, 1).arccos().rad2deg().numpy()
        shifts = found_poses[..., 3:] - true_poses[:, 3:]
        metres = shifts.norm(dim=2).numpy()
        relative_errors = (shifts.abs().sum(2) / true_poses[:, 3:].norm(dim=1)).numpy()

        # Variants that have the same similarity function compute each pair's only once.
        known: dict[tuple[int, int, int], float] = {}
        for name, (levels, similarity) in self._variants.items():
            distances = relative_errors if levels is REL else metres
            pairs: list[list[Pair]] = [[] for _ in order]
            is_close = (distances <= levels[0, 1]) & (degrees <= levels[0, 2])
            for i, j in np.argwhere(is_close).tolist():
                key = id(similarity), i, j  # a callable need not be hashable
                if key not in known:
                    known[key] = similarity(found, i, int(true.ids[j]))
                pairs[i].append(Pair(j, (-known[key], distances[i, j], degrees[i, j])))
            frame = Frame(found.scores.numpy(), found.areas.numpy(), true.areas.numpy(), pairs)
            self._frames[name].append(frame)
        is_ignored = np.zeros(len(true_poses), dtype=bool)
        cars = self._frames["A3DP-Abs"][-1].matches(ABS[level], is_ignored)
        return [
            (int(order[i]), j, metres[i, j], degrees[i, j]) for i, j in enumerate(cars) if j >= 0
        ]

    def figures(self) -> dict[str, Any]:
        """The APs and recalls as fractions, or -1 without any true car, as in the toolkit."""
        baam = {}
        for name in ("A3DP-Abs", "A3DP-Rel"):
            levels, _ = self._variants[name]
            aps, _ = _curves(self._frames[name], levels)
            by_level = {f"c{i}": ap for i, ap in enumerate(aps.tolist())}
            baam[name] = {"mean": float(aps.mean())} | by_level
        figures: dict[str, Any] = {"frames": len(self._frames["A3DP-Abs"]), "unit": "fraction"}
        if "toolkit" in self._frames:
            figures["apolloscape"] = {"metrics": _toolkit(self._frames["toolkit"])}
        return figures | {"baam": baam}


def _toolkit(frames: list[Frame]) -> dict[str, float]:
    """The figures that ApolloScape's toolkit prints, under its names."""
    aps, recalls = _curves(frames, TOOLKIT)
    by_area = {
        name: _curves(frames, TOOLKIT, area_range) for name, area_range in AREA_RANGES.items()
    }
    figures = {"AP": aps, "AP_c0": aps[0], "AP_c3": aps[3]}
    figures |= {f"AP_{name}": ap for name, (ap, _) in by_area.items()}
    for count in (1, 10):
        _, capped_recalls = _curves(frames, TOOLKIT, max_detections=count)
        figures[f"AR_{count}"] = capped_recalls
    figures["AR_100"] = recalls
    figures |= {f"AR_{name}": recall for name, (_, recall) in by_area.items()}
    return {name: float(np.mean(values)) for name, values in figures.items()}


def _curves(
    frames: Sequence[Frame],
    levels: np.ndarray,
    area_range: tuple[float, float] = (-np.inf, np.inf),
    max_detections: int = MAX_DETECTIONS,
) -> tuple[np.ndarray, np.ndarray]:
    """The average precision and the final recall at each level."""

    def outside(areas: np.ndarray) -> np.ndarray:
        return (areas < area_range[0]) | (areas > area_range[1])

    def pooled(parts: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([part[:max_detections] for part in parts])

    ignored = [outside(frame.true_areas) for frame in frames]
    truths = sum((~flags).sum() for flags in ignored)
    if not truths:
        return np.full(len(levels), -1.0), np.full(len(levels), -1.0)
    order = np.argsort(-pooled(frame.scores for frame in frames), kind="stable")
    is_outside = outside(pooled(frame.areas for frame in frames))
    aps = []
    recalls = []
    for level in levels.tolist():
        matches = [
            frame.matches(level, flags) for frame, flags in zip(frames, ignored, strict=True)
        ]
        is_hit = pooled(matches) >= 0
        # A detection without a match has the index -1, and so reads the appended False.
        is_ignored = pooled(np.append(f, False)[m] for f, m in zip(ignored, matches, strict=True))
        is_counted = ~np.where(is_hit, is_ignored, is_outside)
        hits = is_hit[order][is_counted[order]].cumsum()
        precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        aps.append(envelope[np.searchsorted(hits / truths, RECALLS)].mean())
        recalls.append(hits.max(initial=0) / truths)
    return np.array(aps), np.array(recalls)
