"""The prior's training data: the scenes that the frozen bundled model finds in images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.fingerprint import make_fingerprint
from diffpillars.errors import InputError
from diffpillars.models.catalog import load_model
from diffpillars.models.scenes.prior.config import ScenePriorConfig
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Batch, Instances, Sample, Scene

IMAGES_AT_ONCE = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class FoundSample(Sample):
    """A scene with its appearances. Its image has no channels."""

    appearances: Tensor  # [1 + N, A]: the background's, then each object's

    @classmethod
    def of(cls, scene: Scene, classes: Sequence[str]) -> Self:
        vectors = torch.tensor([scene.background, *(item.appearance for item in scene.objects)])
        blank = torch.empty(0, *scene.camera.size)
        return cls.from_scene(blank, scene, classes, appearances=vectors)


class FoundScenes(DetectionDataset):
    """Scenes in memory. `source` is the data set of images in which they were found, if any."""

    def __init__(
        self,
        scenes: Sequence[Scene],
        classes: Sequence[str],
        source: DetectionDataset | None = None,
    ) -> None:
        self.scenes = scenes
        self.classes = tuple(classes)
        self._source = source
        self.samples = [FoundSample.of(scene, classes) for scene in scenes]
        self.name = source.name if source else "found scenes"

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> FoundSample:
        return self.samples[index]

    def annotations(self) -> list[Instances]:
        return [sample.instances for sample in self.samples]

    def fingerprint(self) -> str:
        """That of the images, because another device finds slightly other numbers in them."""
        return self._source.fingerprint() if self._source else make_fingerprint(self.scenes, ())


def find_scenes(dataset: DetectionDataset, config: ScenePriorConfig, device: str) -> FoundScenes:
    """Runs the bundled model on the first images, with their cameras. It reads no label."""
    model = load_model(device=device, precision="bf16")
    scenes = list[Scene]()
    if model.fingerprint != config.weights:
        raise InputError(
            f"the prior is for weights {config.weights}, and the bundled ones are "
            f"{model.fingerprint}"
        )
    indices = range(min(len(dataset), config.scenes))
    for first in progress_bar(indices[::IMAGES_AT_ONCE], "find scenes", "batch"):
        samples = [dataset.read(i) for i in indices[first : first + IMAGES_AT_ONCE]]
        images = [x.image for x in samples]
        cameras = [x.camera for x in samples]
        if (width := min(camera.width for camera in cameras)) < config.image_size[0]:
            raise InputError(
                f"{dataset.name} has an image {width} pixels wide, and the bundled model misses "
                f"objects below {config.image_size[0]}. Lower --model.image-size to accept that"
            )
        scenes += [found.scene for found in model.predict_images(images, cameras, steps=1)]
    return FoundScenes(scenes, config.classes, dataset)


def collate_found(samples: Sequence[FoundSample], slots: int) -> Batch:
    """A batch with no pixels, and with each scene's first objects padded to `slots`."""

    def padded(rows: list[Tensor], length: int, fill: int = 0) -> Tensor:
        stack = pad_sequence(rows, batch_first=True, padding_value=fill)
        return F.pad(stack, (0, 0) * (stack.dim() - 2) + (0, length - stack.shape[1]), value=fill)

    boxes = padded([x.instances.boxes for x in samples], slots).float()
    labels = padded([x.instances.labels for x in samples], slots, -1)
    return Batch(
        images=torch.zeros(len(samples), 3, 0, 0),
        projections=torch.zeros(len(samples), 3, 4, dtype=torch.float64),
        instances=Instances(boxes, labels),
        depth=None,
        lamps=torch.tensor([x.lamps for x in samples]),
        appearances=padded([x.appearances for x in samples], 1 + slots),
    )
