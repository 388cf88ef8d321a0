"""The objects of one image or of a batch, as tensors. Labels and predictions both use this type."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.structures.scene import Scene, SceneObject, spelling

ABSENT: Any = None  # the value of an optional field that the data set or the model does not give
_PADDING = {"labels": -1, "ids": -1}  # every other field is padded with zeros


@dataclass(frozen=True, eq=False)
class Instances:
    """A row for each of N objects. It unpacks as ``boxes, labels, scores = instances``.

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
        return cls(*map(torch.cat, zip(none, *images, strict=True)))

    @property
    def count(self) -> int:
        """N, which in a batch includes the padding."""
        return self.labels.shape[-1]

    def fields(self) -> dict[str, Tensor]:
        """The fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """New instances, with the function applied to every field."""
        return type(self)(**{name: function(value) for name, value in self.fields().items()})

    def pin_memory(self) -> Self:
        """`DataLoader` calls this when it is given ``pin_memory=True``."""
        return self.map(Tensor.pin_memory)

    def select(self, *index: Any) -> Self:
        """``field[index]`` of every field, such as one image of a batch or the rows of a mask."""
        return self.map(lambda field: field[index])

    def where(self, kept: Tensor) -> Self:
        """Turns the objects that are not `kept` into padding, so that no shape changes."""
        fields = {
            name: value.masked_fill(~kept[(..., *[None] * (value.dim() - kept.dim()))], fill)
            for name, value in self.fields().items()
            for fill in [_PADDING.get(name, 0)]
        }
        return type(self)(**fields)

    def gather(self, index: Tensor) -> Self:
        """The objects of a batch that `index` ``[B, M]`` lists. As in NMS, -1 gives padding."""
        rows = torch.arange(len(index), device=index.device)[:, None]
        return self.select(rows, index).where(index >= 0)

    def padded(self, count: int) -> Self:
        """Padded to `count` objects, which must be at least N."""
        fields = {
            name: F.pad(value, (*inner, 0, count - self.count), value=_PADDING.get(name, 0))
            for name, value in self.fields().items()
            for inner in [(0, 0) * (value.dim() - self.labels.dim())]
        }
        return type(self)(**fields)

    def relabelled(self, old: Sequence[str], new: Sequence[str]) -> Self:
        """One image's objects, whose labels index the class names `old`, with labels into `new`."""
        if tuple(old) == tuple(new):
            return self
        return replace(self, labels=class_indices([old[i] for i in self.labels.tolist()], new))

    def warped(self, scale: Sequence[float], shift: Sequence[float]) -> Self:
        """The same objects in an image whose pixel (u, v) has moved to scale·(u, v) + shift."""
        a = torch.tensor([*scale, 1.0])
        b = torch.tensor([*shift, 0.0])
        changes = {}
        if self.boxes_2d is not None:
            corners = self.boxes_2d.view(-1, 2, 2) * a[:2] + b[:2]
            changes["boxes_2d"] = corners.sort(dim=1).values.flatten(1)
        if self.keypoints is not None:
            changes["keypoints"] = self.keypoints * a + b
        if self.areas is not None:
            changes["areas"] = self.areas * abs(scale[0] * scale[1])
        return replace(self, **changes)

    def resized(self, old: Sequence[int], new: Sequence[int]) -> Self:
        """The same objects after their image is stretched from one (height, width) to another."""
        scale = new[1] / old[1], new[0] / old[0]
        return self.warped(scale, [(s - 1) / 2 for s in scale])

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
