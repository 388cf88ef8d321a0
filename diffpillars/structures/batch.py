"""Samples stacked into the tensors that a model's losses take."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffpillars.errors import require_type
from diffpillars.runtime.devices import upload
from diffpillars.structures.geometry import project_boxes
from diffpillars.structures.instances import Instances
from diffpillars.structures.sample import Sample

InputSize = Callable[[tuple[int, int]], tuple[int, int]]


class Batch(NamedTuple):
    """B images of one size, with their labels."""

    images: Tensor  # [B, 3, H, W], sRGB in [0, 1]
    projections: Tensor  # [B, 3, 4] float64, as `Camera.projection` gives them
    instances: Instances  # [B, N, ...]. `boxes_2d` and `ignore` are always present
    depth: Tensor | None  # [B, H, W], if every sample has a depth map
    lamps: Tensor  # [B, L, 3]. L is 0 if the data has no lights
    render_targets: "Batch | None" = None  # what a renderer should draw, if not these images
    zooms: Tensor | None = None  # [B]: the images' magnification, if a model's `collate` records it
    windows: Tensor | None = None  # [B, 4]: each image's 2D box, if a model's `collate` pads them
    appearances: Tensor | None = None  # [B, 1 + N, A]: the background's, then each object's

    def to(self, device: torch.device | str) -> Self:
        """The batch on that device. The host does not wait for the copies."""
        return tree_map_only(Tensor, lambda tensor: upload(tensor, torch.device(device)), self)

    def padded(self, count: int) -> Self:
        """Padded to `count` objects an image, which must be at least as many as it has."""
        targets = self.render_targets and self.render_targets.padded(count)
        return self._replace(instances=self.instances.padded(count), render_targets=targets)


def require_samples(items: Sequence[object]) -> None:
    for item in items:
        require_type("an item of a data set", item, Sample)


def collate(samples: Sequence[Sample], classes: Sequence[str], input_size: InputSize) -> Batch:
    """Stacks samples for a model. `Model.collate` calls this with the model's own arguments.

    Args:
        samples: If any has an `edit`, the batch gets `render_targets`.
        classes: The names that the batch's labels will index. Without any, each sample keeps its
            own labels.
        input_size: Maps the first image's (height, width) to the size that all are stretched to.
    """
    require_samples(samples)
    batch = _stack(samples, classes, input_size)
    if not any(sample.edit for sample in samples):
        return batch
    targets = [sample.edit or sample for sample in samples]
    return batch._replace(render_targets=_stack(targets, classes, input_size))


def _stack(samples: Sequence[Sample], classes: Sequence[str], input_size: InputSize) -> Batch:
    size = input_size(samples[0].camera.size)
    samples = [sample.resized(size) for sample in samples]
    projections = torch.stack([sample.camera.projection() for sample in samples])
    rows = [each.instances.relabelled(each.classes, classes or each.classes) for each in samples]
    instances = Instances.stack(rows)
    boxes = instances.boxes.float()
    labels = instances.labels.long()
    optional = {
        "boxes_2d": project_boxes(boxes, projections, size),
        "ignore": torch.zeros_like(labels, dtype=torch.bool),
    }
    for name, values in optional.items():
        for b, row in enumerate(rows):
            if (given := getattr(row, name)) is not None:
                values[b, : row.count] = given
    depths = [sample.depth.float() for sample in samples if sample.depth is not None]
    return Batch(
        torch.stack([sample.image for sample in samples]).float(),
        projections,
        replace(instances, boxes=boxes, labels=labels, **optional),
        torch.stack(depths) if len(depths) == len(samples) else None,
        torch.stack([torch.tensor(sample.lamps).view(-1, 3) for sample in samples]),
    )
