"""The prior's training data: the scenes that the frozen bundled model finds in images."""

from collections.abc import Sequence

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.derived import DerivedData
from diffpillars.datasets.fingerprint import make_fingerprint
from diffpillars.errors import InputError
from diffpillars.models.catalog import as_detector, load_model
from diffpillars.models.scenes.prior.config import ScenePriorConfig
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Scene

IMAGES_AT_ONCE = 10


class FoundScenes(DerivedData):
    """Scenes in memory. `source` is the data set of images in which they were found, if any."""

    def __init__(self, scenes: Sequence[Scene], source: DetectionDataset | None = None) -> None:
        self.scenes = scenes
        self._source = source
        self.name = source.name if source else "found scenes"

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Scene:
        return self.scenes[index]

    def fingerprint(self) -> str:
        """The images' fingerprint, because another device finds slightly other numbers in them."""
        return self._source.fingerprint() if self._source else make_fingerprint(self.scenes, ())


def find_scenes(dataset: DetectionDataset, config: ScenePriorConfig, device: str) -> FoundScenes:
    """Runs the bundled model on the first images, with their cameras. It reads no label."""
    model = as_detector(load_model(device=device, precision="bf16"))
    scenes: list[Scene] = []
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
        width = min(camera.width for camera in cameras)
        if width < config.image_size[0]:
            raise InputError(
                f"{dataset.name} has an image {width} pixels wide, and the bundled model misses "
                f"objects below {config.image_size[0]}. Lower --model.image-size to accept that"
            )
        scenes += [found.scene for found in model.predict_images(images, cameras, steps=1)]
    return FoundScenes(scenes, dataset)
