"""What every data source yields, and the batches that models take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from diffpillars.devices import upload
from diffpillars.errors import InputError
from diffpillars.geometry import Camera, Scene, frames
from diffpillars.geometry.cars import Cars

SIZE_STEP = 16  # the backbone's coarsest stride


@dataclass(frozen=True)
class View:
    """An image, and its true scene: the camera and the labelled boxes, without appearances."""

    image: Tensor  # [3, H, W], sRGB in [0, 1]
    truth: Scene
    depth: Tensor | None = None  # [H, W] along the optical axis, and 0 where it is not known
    outlines: Tensor | None = None  # [N, 4]: labelled 2D boxes, as left, top, right and bottom
    obscure: Tensor | None = None  # [N]: too small, hidden or cut off for its benchmark to count
    cars: Cars | None = None  # ApolloCar3D's labels, in place of the scene's boxes

    def resized(self, size: tuple[int, int]) -> Self:
        """Stretched to (height, width)."""
        camera, depth, outlines = self.truth.camera, self.depth, self.outlines
        if camera.size == size:
            return self
        if depth is not None:  # a mean would blur edges, and mix depths with their absence
            depth = F.interpolate(depth[None, None], size, mode="nearest-exact")[0, 0]
        if outlines is not None:
            scale = size[1] / camera.width, size[0] / camera.height
            outlines = (outlines + 0.5) * outlines.new_tensor(scale * 2) - 0.5
        cars = self.cars and self.cars.resized(camera.size, size)
        truth = replace(self.truth, camera=camera.resized(*size[::-1]))
        return type(self)(resize(self.image, size), truth, depth, outlines, self.obscure, cars)


@dataclass(frozen=True)
class Sample:
    name: str
    view: View
    edit: View | None = None  # the first objects or all, rearranged or seen from elsewhere


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


def working_size(size: Sequence[int], width: int) -> tuple[int, int]:
    """The (height, width) at which a model of this `width` handles a picture of `size`."""
    if not 1 / 4 <= size[0] / size[1] <= 4:
        raise InputError(
            f"a picture's sides may differ at most fourfold, got {size[1]} x {size[0]}"
        )
    return max(round(width * size[0] / size[1] / SIZE_STEP), 1) * SIZE_STEP, width


def projections_at(cameras: Sequence[Camera], size: tuple[int, int]) -> Tensor:
    """``[B, 3, 4]``, for their pictures stretched to (height, width)."""
    return torch.stack([camera.resized(*size[::-1]).projection() for camera in cameras])


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """``[3, H, W]`` at another size, antialiased."""
    if image.shape[1:] == size:
        return image
    return F.interpolate(image[None], size, mode="bicubic", antialias=True)[0].clamp(0, 1)


class Views(NamedTuple):
    """Views of one size. Objects are padded with zero boxes and the label -1."""

    images: Tensor  # [B, 3, H, W]
    projections: Tensor  # [B, 3, 4]
    boxes: Tensor  # [B, N, 7]
    labels: Tensor  # [B, N]
    lamps: Tensor  # [B, L, 3]; L is 0 where the data gives none
    depth: Tensor  # [B, H, W]; H is 0 unless every view has one
    outlines: Tensor  # [B, N, 4]; where the data gives none, those of the boxes
    obscure: Tensor  # [B, N]
    cars: Cars | None

    @classmethod
    def stack(cls, views: Sequence[View], classes: Sequence[str], size: tuple[int, int]) -> Self:
        views = [view.resized(size) for view in views]
        projections = projections_at([view.truth.camera for view in views], size)
        boxes = pad_sequence([view.truth.boxes for view in views], batch_first=True)
        labels = [class_indices(view.truth.spelled_as(classes), classes) for view in views]
        outlines = frames.outlines(boxes, projections, size)
        obscure = torch.zeros(boxes.shape[:2], dtype=torch.bool)
        for b, view in enumerate(views):
            for rows, given in ((outlines, view.outlines), (obscure, view.obscure)):
                if given is not None:
                    rows[b, : len(given)] = given
        depths = [view.depth for view in views if view.depth is not None]
        return cls(
            torch.stack([view.image for view in views]),
            projections,
            boxes,
            pad_sequence(labels, batch_first=True, padding_value=-1),
            torch.stack([view.truth.lamp_positions for view in views]),
            torch.stack(depths) if len(depths) == len(views) else torch.empty(len(views), 0, 0),
            outlines,
            obscure,
            Cars.stack(cars) if (cars := [view.cars for view in views if view.cars]) else None,
        )

    def to(self, device: torch.device) -> Self:
        return tree_map_only(Tensor, lambda tensor: upload(tensor, device), self)

    @property
    def slots(self) -> int:
        """How many objects or cars each image has room for."""
        return max(self.boxes.shape[1], self.cars.ids.shape[1] if self.cars else 0)

    def padded(self, slots: int) -> Self:
        """With room for exactly this many, which must be at least `slots`."""

        def padded(name: str, field: Tensor) -> Tensor:
            borders = *[0, 0] * (field.dim() - 2), 0, slots - field.shape[1]
            return F.pad(field, borders, value=-(name in ("labels", "ids")))

        names = "boxes", "labels", "outlines", "obscure"
        cars = self.cars and Cars(*map(padded, Cars._fields, self.cars))
        return self._replace(
            cars=cars, **{name: padded(name, getattr(self, name)) for name in names}
        )


class Batch(NamedTuple):
    inputs: Views
    targets: Views  # what a renderer should draw: the inputs' first objects or all, in order


class Objects(NamedTuple):
    """What a model finds, padded with zero boxes and the label -1."""

    boxes: Tensor  # [B, N, 7]
    labels: Tensor  # [B, N]
    scores: Tensor  # [B, N]

    def only(self, kept: Tensor) -> Self:
        """Turns the others into padding."""
        return type(self)(
            self.boxes.where(kept[..., None], 0),
            self.labels.where(kept, -1),
            self.scores.where(kept, 0),
        )

    def at(self, index: Tensor) -> Self:
        """The objects ``[B, M]``, as NMS lists them: -1 gives padding."""
        rows = torch.arange(len(index), device=index.device)[:, None]
        return type(self)(*(field[rows, index] for field in self)).only(index >= 0)


def class_indices(scene: Scene, classes: Sequence[str]) -> Tensor:
    for label in scene.labels:
        if label not in classes:
            raise InputError(f"unknown label {label!r}: the model knows {', '.join(classes)}")
    return torch.tensor([classes.index(label) for label in scene.labels], dtype=torch.int64)
