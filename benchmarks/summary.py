"""Sorts the benchmarks' rows into op families, and chooses those that the manual shows."""

import re
from typing import NamedTuple

# Each family, and how the names of its rows begin.
FAMILIES = {
    "Lift": "frustum_to_bev",
    "Lift in two steps": "frustum_to_voxel|bev_collapse",
    "Pooling": "bev_pool|frustum_cells",
    "Attention": "attention",
    "Window attention": "window_attention",
    "Deformable attention": "deformable_attention",
    "Deformable aggregation": "deformable_aggregation",
    "Deformable convolution": "deform_conv2d",
    "Normalisation": "group_norm",
    "Rotated IoU": "box_",
    "Oriented IoU": "oriented_box_iou",
    "NMS": "(batched_)?nms_",
    "Soft NMS": "(batched_)?soft_nms_",
    "Points in boxes": "points_",
    "Rays": "cast_rays|trace_",
    "Rasterisers": "rasterize_",
    "Whole models": "training step|sampling|imported|reconstruct",
    "Other": "",
}
MOST_ROWS = 20


class Result(NamedTuple):
    """A row that has a rival. If it stands for several timings, they span `ratio` to `up_to`."""

    name: str
    ms: float | None
    rival: str
    ratio: float
    up_to: float | None = None

    @property
    def highest(self) -> float:
        return self.up_to or self.ratio


def family_of(name: str) -> str:
    return next(family for family, start in FAMILIES.items() if re.match(start, name))


def by_family(results: list[Result]) -> dict[str, list[Result]]:
    """Each family that has results, with them from the worst ratio to the best."""
    families: dict[str, list[Result]] = {family: [] for family in FAMILIES}
    for result in sorted(results, key=lambda result: result.ratio):
        families[family_of(result.name)].append(result)
    return {family: members for family, members in families.items() if members}


def median(members: list[Result]) -> Result:
    """The middle one of a family's sorted results, or the worse of the middle two.

    An op's example is a small call that races only our reference, so it is a last resort.
    """
    workloads = [result for result in members if "its example" not in result.name] or members
    return workloads[(len(workloads) - 1) // 2]


def shown(families: dict[str, list[Result]]) -> list[Result]:
    """Each family's median, between its worst and its best if `MOST_ROWS` leaves room for those."""
    spread = []
    for members in families.values():
        spread += dict.fromkeys([members[0], median(members), members[-1]])
    if len(spread) <= MOST_ROWS:
        return spread
    return [median(members) for members in families.values()]
