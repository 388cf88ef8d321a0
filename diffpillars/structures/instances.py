"""The objects of one image or of a batch, as tensors. Labels and predictions both use this type."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.images import Size
from diffpillars.structures.scene import Scene, SceneObject, spelling

ABSENT: Any = None  # the value of an optional field that the data set or the model does not give
_PADDING = {"labels": -1, "ids": -1}  # every other field is padded with zeros


@dataclass(frozen=True, eq=False)
class Instances:
    """N objects, a row for each. They unpack as ``boxes, labels, scores = instances``.

    In a batch, every field has a first axis for the images, and an image with fewer than N objects
    is padded with zero boxes and the label -1. The fields after `scores` may be None.
    """

    boxes: Tensor  # [N, 7]: x, y, z, dx, dy, dz and yaw, in the world
    labels: Tensor  # [N] int64: an index into a list of class names
    scores: Tensor = ABSENT  # [N], from 0 to 1. By default, all 1
    boxes_2d: Tensor = ABSENT  # [N, 4]: left, top, right and bottom, in pixels
    ignore: Tensor = ABSENT  # [N] bool: too small, hidden or cut off for the benchmark to count
    poses: Tensor = ABSENT  # [N, 6] in the camera's frame, as `structures.meshes` defines them
    ids: Tensor = ABSENT  # [N] int64: an index into the data set's template meshes
    vertices: Tensor = ABSENT  # [N, V, 3]: each object's own mesh, before its pose is applied
    keypoints: Tensor = ABSENT  # [N, K, 3]: u, v and a confidence, which is 0 if it is not seen
    areas: Tensor = ABSENT  # [N]: the number of visible pixels

    def __post_init__(self) -> None:
        if self.scores is None and isinstance(self.labels, Tensor):
            object.__setattr__(self, "scores", torch.ones_like(self.labels, dtype=torch.float32))

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.boxes, self.labels, self.scores))

    @classmethod
    def from_scene(cls, scene: Scene, classes: Sequence[str]) -> Self:
        """The scene's objects, with float64 boxes and with labels that index `classes`."""
        boxes = torch.tensor([item.box for item in scene.objects], dtype=torch.float64)
        return cls(boxes.view(-1, 7), class_indices(scene.labels, classes), scene.scores)

    @classmethod
    def from_poses(cls, poses: Tensor, ids: Tensor, **fields: Tensor) -> Self:
        """Objects of class 0 that are labelled with a pose and a mesh. Their boxes are zero."""
        boxes = poses.new_zeros(*ids.shape, 7)
        fields = {"areas": torch.zeros(ids.shape)} | fields
        return cls(boxes, torch.zeros_like(ids), poses=poses, ids=ids, **fields)

    @classmethod
    def stack(cls, images: Sequence[Self]) -> Self:
        """A batch, padded to at least one object. It has the fields that every image has."""
        count = max(1, *(each.count for each in images))
        rows = [each.padded(count).fields() for each in images]
        shared = (name for name in rows[0] if all(name in row for row in rows))
        return cls(**{name: torch.stack([row[name] for row in rows]) for name in shared})

    @classmethod
    def concatenate(cls, images: Sequence[Self]) -> Self:
        """The boxes, labels and scores of several images' objects, as one list."""
        none = torch.zeros(0, 7), torch.zeros(0, dtype=torch.int64), torch.zeros(0)
        boxes, labels, scores = zip(none, *images, strict=True)
        return cls(torch.cat(boxes), torch.cat(labels), torch.cat(scores))

    @property
    def count(self) -> int:
        """The number of objects, N, which in a batch includes the padding."""
        return self.labels.shape[-1]

    def fields(self) -> dict[str, Tensor]:
        """The fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """New instances, with the function applied to every field."""
        return type(self)(**{name: function(value) for name, value in self.fields().items()})

    def pin_memory(self) -> Self:
        """A copy in pinned memory, for a `DataLoader` that is given ``pin_memory=True``."""
        return self.map(Tensor.pin_memory)

    def select(self, *index: Any) -> Self:
        """``field[index]`` of every field, such as one image of a batch or the rows of a mask."""
        return self.map(lambda field: field[index])

    def where(self, kept: Tensor) -> Self:
        """Turns the objects that are not `kept` into padding, so that no shape changes."""
        fields = {}
        for name, value in self.fields().items():
            new_axes = (None,) * (value.dim() - kept.dim())
            fields[name] = value.masked_fill(~kept[..., *new_axes], _PADDING.get(name, 0))
        return type(self)(**fields)

    def gather(self, index: Tensor) -> Self:
        """The objects of a batch that `index` ``[B, M]`` lists. As in NMS, -1 gives padding."""
        rows = torch.arange(len(index), device=index.device)[:, None]
        return self.select(rows, index).where(index >= 0)

    def padded(self, count: int) -> Self:
        """The instances, padded to `count` objects, which must be at least N."""
        fields = {}
        for name, value in self.fields().items():
            inner_axes = (0, 0) * (value.dim() - self.labels.dim())  # which keep their lengths
            padding = (*inner_axes, 0, count - self.count)
            fields[name] = F.pad(value, padding, value=_PADDING.get(name, 0))
        return type(self)(**fields)

    def relabelled(self, old: Sequence[str], new: Sequence[str]) -> Self:
        """One image's objects, whose labels index the class names `old`, with labels into `new`."""
        if tuple(old) == tuple(new):
            return self
        return replace(self, labels=class_indices([old[i] for i in self.labels.tolist()], new))

    def warped(self, scale: Sequence[float], shift: Sequence[float]) -> Self:
        """The same objects in an image whose pixel (u, v) has moved to scale·(u, v) + shift."""
        factors = torch.tensor([*scale, 1.0])
        offsets = torch.tensor([*shift, 0.0])
        changes = {}
        if self.boxes_2d is not None:
            corners = self.boxes_2d.view(-1, 2, 2) * factors[:2] + offsets[:2]
            changes["boxes_2d"] = corners.sort(dim=1).values.flatten(1)
        if self.keypoints is not None:
            changes["keypoints"] = self.keypoints * factors + offsets
        if self.areas is not None:
            changes["areas"] = self.areas * abs(scale[0] * scale[1])
        return replace(self, **changes)

    def resized(self, old: Size, new: Size) -> Self:
        """The same objects after their image is stretched from one (height, width) to another."""
        old_height, old_width = old
        new_height, new_width = new
        scale = new_width / old_width, new_height / old_height
        return self.warped(scale, [(factor - 1) / 2 for factor in scale])

    def scene_objects(self, classes: Sequence[str]) -> tuple[SceneObject, ...]:
        """One image's objects for a `Scene`. Those whose box has no size are left out."""
        rows = zip(*(field.tolist() for field in self), strict=True)
        return tuple(SceneObject(classes[k], score, box) for box, k, score in rows if any(box[3:6]))


torch.export.register_dataclass(Instances, serialized_type_name="diffpillars.Instances")


def class_indices(labels: Sequence[str], classes: Sequence[str]) -> Tensor:
    """The index of each label among `classes`. Letter case is ignored."""
    names = [spelling(label, classes) for label in labels]
    if unknown := [name for name in names if name not in classes]:
        raise InputError(f"unknown label {unknown[0]!r}: the model knows {', '.join(classes)}")
    return torch.tensor([classes.index(name) for name in names], dtype=torch.int64)
