"""Warnings of the labels that a RoI detector does not learn."""

from collections.abc import Iterator, Sequence

from diffpillars.datasets.base import DetectionDataset, count_labels
from diffpillars.errors import InputError
from diffpillars.structures import Instances


def check_ignored(images: Sequence[Instances], classes: Sequence[str]) -> Iterator[str]:
    """Yields a warning if some objects are marked `ignore`. Raises if all are."""
    ignored = [rows.labels[rows.ignore] for rows in images if rows.ignore is not None]
    count = sum(len(labels) for labels in ignored)
    if not count:
        return
    description = (
        f"{count_labels(ignored, classes)}, which are marked `ignore`, as those "
        "beyond KITTI's hard difficulty are: --model.all-objects learns them too"
    )
    if count == sum(rows.count for rows in images):
        raise InputError(f"the only labels are {description}")
    yield f"Not learned: {description}."


def check_centers(dataset: DetectionDataset, indices: Sequence[int]) -> Iterator[str]:
    """Yields a warning if boxes are centred outside their images, and so have no heatmap peak."""
    outside = 0
    total = 0
    for sample in map(dataset.read, indices):
        u, v, depth = sample.camera.project(sample.instances.boxes[:, :3]).unbind(-1)
        is_inside = (u >= 0) & (u < sample.camera.width) & (v >= 0) & (v < sample.camera.height)
        outside += int((~is_inside | (depth <= 0)).sum())
        total += len(depth)
    if outside:
        yield (
            f"Not learned: boxes whose centre lies outside the image, which are {outside} of "
            f"{total} in a sample of {len(indices)} images. CaDDN can learn such boxes."
        )
