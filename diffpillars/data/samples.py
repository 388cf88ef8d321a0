"""What every data source yields, and the batches that models take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from diffpillars.devices import upload
from diffpillars.errors import InputError
from diffpillars.geometry import Camera, Scene

SIZE_STEP = 16  # the backbone's coarsest stride


@dataclass(frozen=True)
class View:
    """An image, and its true scene: the camera and the labelled boxes, without appearances."""

    image: Tensor  # [3, H, W], sRGB in [0, 1]
    truth: Scene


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


def working_view(cameras: Sequence[Camera], width: int) -> tuple[tuple[int, int], Tensor]:
    """The first camera's working size, and every camera's projection ``[B, 3, 4]`` at that size."""
    height, width = working_size(cameras[0].size, width)
    projections = [camera.resized(width, height).projection() for camera in cameras]
    return (height, width), torch.stack(projections)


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

    @classmethod
    def stack(cls, views: Sequence[View], classes: Sequence[str], width: int) -> Self:
        size, projections = working_view([view.truth.camera for view in views], width)
        labels = [class_indices(view.truth, classes) for view in views]
        return cls(
            torch.stack([resize(view.image, size) for view in views]),
            projections,
            pad_sequence([view.truth.boxes for view in views], batch_first=True),
            pad_sequence(labels, batch_first=True, padding_value=-1),
            torch.stack([view.truth.lamp_positions for view in views]),
        )

    def to(self, device: torch.device) -> Self:
        return type(self)(*(upload(tensor, device) for tensor in self))


class Batch(NamedTuple):
    inputs: Views
    targets: Views  # what a renderer should draw: the inputs' first objects or all, in order


def class_indices(scene: Scene, classes: Sequence[str]) -> Tensor:
    for label in scene.labels:
        if label not in classes:
            raise InputError(f"unknown label {label!r}: the model knows {', '.join(classes)}")
    return torch.tensor([classes.index(label) for label in scene.labels], dtype=torch.int64)
