"""What a result of `detect` was made from, as its scene file records it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.image_files import ImageFiles
from diffpillars.errors import InputError
from diffpillars.files import read_fields, reading
from diffpillars.structures import Camera, Sample

FIELD = "detected_from"


@dataclass(frozen=True)
class Provenance:
    """The image, camera, weights and options that a scene file was detected from.

    `Scene.load` leaves it behind, so a scene that a user has edited and saved has none.
    """

    image: str  # a digest, as the next three are
    camera: str | None  # None if the model chose the camera
    weights: str
    options: str
    files: tuple[str, ...]  # the image's results, relative to their folder, the scene file first

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """The record in a scene file that `detect` wrote under this name, or else None."""
        try:
            with reading(path, "scene file"):
                found = msgspec.convert(read_fields(path).get(FIELD), cls)
        except InputError:
            return None
        files = [Path(name) for name in found.files]
        stays_inside = not any(file.is_absolute() or ".." in file.parts for file in files)
        names_this_file = found.files[:1] == (path.name,)
        return found if stays_inside and names_this_file else None


def input_digests(
    dataset: DetectionDataset, index: int, sample: Sample | None = None
) -> tuple[str, str | None]:
    """The digests of a sample's image and camera. The sample is read if they need it."""
    path = dataset.source(index)
    if isinstance(dataset, ImageFiles) and not dataset.has_cameras:
        if dataset.is_frame(index):
            return _tensor_digest(dataset.image(index) if sample is None else sample.image), None
        return _file_digest(path), None
    sample = sample or dataset.read(index)
    image = _file_digest(path) if path.is_file() else _tensor_digest(sample.image)
    return image, _camera_digest(sample.camera)


def model_digests(model: Any, options: Mapping[str, Any]) -> tuple[str, str]:
    """The digests of a model's tensors, and of its config with the options of its inference."""
    weights = model.fingerprint or _tensor_digest(*model.parameters(), *model.buffers())
    return weights, _text_digest((model.config, sorted(options.items())))


def _file_digest(path: Path) -> str:
    with reading(path, "image"):
        return _digest(path.read_bytes())


def _camera_digest(camera: Camera) -> str:
    """A digest of a camera's numbers in millionths, as other machines may round differently."""
    rows = camera.size, camera.focal, camera.principal, camera.position, *camera.rotation
    numbers = chain[float](*rows, *(camera.lidar or ()))
    return _text_digest([round(1e6 * number) for number in numbers])


def _tensor_digest(*tensors: Tensor) -> str:
    flat = (tensor.detach().cpu().contiguous().flatten() for tensor in tensors)
    return _text_digest([_digest(x.view(torch.uint8).numpy().tobytes()) for x in flat])


def _text_digest(value: object) -> str:
    return _digest(repr(value).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
