"""What the loop and the commands know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence, Sized
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import torch
from PIL import Image
from torch import Tensor, nn

from diffpillars.data.samples import Batch, projections_at, resize
from diffpillars.errors import InputError, require_type
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.models.weights import load_weights, save_weights

Config = TypeVar("Config")
Method = TypeVar("Method", bound=Callable[..., Any])


def inference(method: Method) -> Method:
    """Runs a model's method without gradients, and under autocast if the model `infers_in_bf16`."""

    @wraps(method)
    def run(model: "Model[Any]", *args: Any, **options: Any) -> Any:
        low = model.infers_in_bf16 and torch.autocast(model.device.type, torch.bfloat16)
        with torch.no_grad(), low or nullcontext():
            return method(model, *args, **options)

    return cast(Method, run)


def check_max_objects(images: Sequence[Sized], limit: int, option: str) -> str | None:
    """A warning if an image holds more objects than the `limit` set by ``--model.<option>``."""
    if (most := max(map(len, images), default=0)) <= limit:
        return None
    return f"an image holds {most} objects, and --model.{option} lets the model find only {limit}"


class Model(nn.Module, ABC, Generic[Config]):
    schema: ClassVar[Any]  # the class of its config
    former_caps: ClassVar[tuple[tuple[str, int], ...]] = ()
    """The limits on detections that version 0.4.0's presets set, as (config field, value).
    Loading a weights file of that version lifts them."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.fingerprint: str | None = None  # of the weights file that this was loaded from
        self.infers_in_bf16 = False  # geometry stays in float32 either way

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

    def loss_phase(self, progress: float) -> Hashable | None:
        """A value that stays the same for as long as `losses` makes the same use of `progress`.

        One CUDA graph serves each phase. None means that no graph can: `losses` waits for the
        device, or its tensors' shapes depend on more than the batch's.
        """
        return None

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

    def check_images(self, images: Sequence[Sequence[SceneObject]]) -> list[str | None]:
        """As `check_objects`, for each training image's objects. Returns each check's warning."""
        return [self.check_objects([item for objects in images for item in objects])]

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
