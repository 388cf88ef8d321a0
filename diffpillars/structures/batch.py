"""Samples stacked into the tensors that a model's losses take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from diffpillars.errors import InputError, require_type
from diffpillars.images import Size
from diffpillars.runtime.devices import upload
from diffpillars.structures.camera import Camera
from diffpillars.structures.geometry import project_boxes
from diffpillars.structures.instances import Instances
from diffpillars.structures.sample import Sample


class Batch(NamedTuple):
    """B images of one size, with their labels."""

    images: Tensor  # [B, 3, H, W], sRGB in [0, 1]
    projections: Tensor  # [B, 3, 4] float64, as `Camera.projection` gives them
    instances: Instances  # [B, N, ...]. `boxes_2d` and `ignore` are always present
    depth: Tensor | None  # [B, H, W], if every sample has a depth map
    lamps: Tensor  # [B, L, 3]. L is 0 if the data has no lights
    render_targets: "Batch | None" = None  # what a renderer should draw, if not these images
    extras: Mapping[str, Tensor] = {}  # each [B, ...]: the samples' own, and the transform's

    def to(self, device: torch.device | str) -> Self:
        """The batch on that device. The host does not wait for the copies."""
        return tree_map_only(Tensor, lambda tensor: upload(tensor, torch.device(device)), self)

    def padded(self, count: int) -> Self:
        """The batch, padded to `count` objects an image, which must be no fewer than it has."""
        targets = None if self.render_targets is None else self.render_targets.padded(count)
        return self._replace(instances=self.instances.padded(count), render_targets=targets)


def require_samples(items: Sequence[object]) -> None:
    for item in items:
        require_type("an item of a data set", item, Sample)


def collate(
    samples: Sequence[Sample], classes: Sequence[str], size_for: Callable[[Camera], Size]
) -> Batch:
    """Stacks samples for a model.

    Args:
        samples: If any has an `edit`, the batch gets `render_targets`.
        classes: The names that the batch's labels will index. Without any, each sample keeps its
            own labels.
        size_for: Maps the first sample's camera to the size that all are stretched to.
    """
    require_samples(samples)
    batch = _stack(samples, classes, size_for(samples[0].camera))
    if not any(sample.edit for sample in samples):
        return batch
    targets = [sample.edit or sample for sample in samples]
    without_extras = [replace(target, extras={}) for target in targets]
    size = size_for(targets[0].camera)
    return batch._replace(render_targets=_stack(without_extras, classes, size))


def _stack(samples: Sequence[Sample], classes: Sequence[str], size: Size) -> Batch:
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
    for b, row in enumerate(rows):
        given = row.fields()
        for name in optional.keys() & given.keys():
            optional[name][b, : row.count] = given[name]
    depths = [sample.depth.float() for sample in samples if sample.depth is not None]
    return Batch(
        images=torch.stack([sample.image for sample in samples]).float(),
        projections=projections,
        instances=replace(instances, boxes=boxes, labels=labels, **optional),
        depth=torch.stack(depths) if len(depths) == len(samples) else None,
        lamps=torch.stack([torch.tensor(sample.lamps).view(-1, 3) for sample in samples]),
        extras=_stack_extras(samples),
    )


def _stack_extras(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Stacks each of the samples' extras. A first axis that varies is padded with zeros."""
    stacked = {}
    for name in sorted({name for sample in samples for name in sample.extras}):
        tensors = [sample.extras[name] for sample in samples if name in sample.extras]
        if len(tensors) < len(samples):
            raise InputError(f"only some of a batch's samples have the extra {name!r}")
        if len({(tensor.dim(), tensor.shape[1:], tensor.dtype) for tensor in tensors}) > 1:
            kinds = sorted({f"{tensor.dtype} of {list(tensor.shape)}" for tensor in tensors})
            raise InputError(
                f"the samples' extra {name!r} may differ only in the length of its first axis, "
                f"got {', '.join(kinds)}"
            )
        is_scalar = tensors[0].dim() == 0
        stacked[name] = (
            torch.stack(tensors) if is_scalar else pad_sequence(tensors, batch_first=True)
        )
    return stacked
