"""What the loop and the commands know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from diffpillars.data.samples import Batch, projections_at, resize
from diffpillars.errors import InputError, require_type
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.models.weights import load_weights, save_weights

Config = TypeVar("Config")


class Model(nn.Module, ABC, Generic[Config]):
    schema: ClassVar[Any]  # the class of its config

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.fingerprint: str | None = None  # of the weights file that this was loaded from

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """The model in a weights file, on the CPU and in evaluation mode."""
        return load_weights(Path(path), cls)

    def save(self, path: str | Path) -> None:
        save_weights(self, self.config, Path(path))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]: ...

    @property
    def needs_depth(self) -> bool:
        """Whether its losses read the depth of a batch's views."""
        return False

    @abstractmethod
    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) at which it reads an image of this size."""

    @abstractmethod
    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted terms, when this share of the run is done."""

    @abstractmethod
    def reconstruct(
        self, image: Tensor | Image.Image | str | Path, camera: Camera | None = None
    ) -> Scene:
        """An image's objects, by falling score."""

    @abstractmethod
    def load_imagenet(self) -> None:
        """Gives the backbone its pretrained weights."""

    @abstractmethod
    def networks(self) -> list[nn.Module]:
        """The parts whose inputs have the same sizes at every step."""

    def compile_networks(self) -> None:
        """Has `torch.compile` fuse the biases, sums and casts that lie between our kernels.

        On a GPU it also replays each network's forward and backward as CUDA graphs.
        """
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        for network in self.networks():
            network.compile(dynamic=False, mode=mode)

    def check_objects(self, objects: Sequence[SceneObject]) -> str | None:
        """Raises if it cannot learn these objects. Returns a warning if it will miss a few."""
        return None

    def inputs(self, images: Sequence[Tensor], cameras: Sequence[Camera]) -> tuple[Tensor, Tensor]:
        """A batch and its projections, on the model's device and at the first image's size."""
        for image, camera in zip(images, cameras, strict=True):
            require_type("camera", camera, Camera)
            if image.shape[1:] != camera.size:
                raise InputError(
                    f"the image is {image.shape[2]} x {image.shape[1]}, but its camera is "
                    f"{camera.width} x {camera.height}"
                )
        size = self.input_size(cameras[0].size)
        batch = torch.stack([resize(image, size) for image in images])
        return batch.to(self.device), projections_at(cameras, size).to(self.device)
