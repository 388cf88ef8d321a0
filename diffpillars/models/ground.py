"""Detectors that can take their depths from a flat ground, and whether the data has one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from diffpillars.console import log
from diffpillars.datasets.base import DetectionDataset
from diffpillars.models.detector import Config, Detector, indices_to_check
from diffpillars.structures import Instances, geometry

MAX_GAP = 0.2  # between a standing box's bottom and the ground, as a share of the box's height
MAX_STRAYS = 0.05  # the share of the boxes that may be farther from it, as mistaken labels are


class GroundedDetector(Detector[Config]):
    """A detector whose config has a `ground`: the z on which every object stands, or None."""

    depth_fields: ClassVar[tuple[str, ...]] = ()
    """The config's fields that give its first depths, and that `depth_settings` fits."""

    def depth_settings(self, depths: Tensor, focals: Tensor) -> dict[str, Any]:
        """The `depth_fields` without a ground, for true depths ``[N]`` and focals ``[N, 2]``."""
        return {}

    def config_for(self, dataset: DetectionDataset, resumed: Config | None) -> Config:
        """Gives up the presets' ground at z = 0 if the boxes do not stand on it."""
        config: Any = self.config
        if config.ground != 0:
            return config
        if resumed is not None:
            if vars(resumed)["ground"] is not None:
                return config
            settings = {name: getattr(resumed, name) for name in self.depth_fields}
            return replace(config, ground=None, **settings)
        images = dataset.annotations()
        finding = _off_the_ground(images, config.ground)
        if finding is None:
            return config
        log(
            f"{finding}, so the model assumes no ground. If they all stand on another plane, give "
            "its z as --model.ground."
        )
        depths, focals = self._depths_and_focals(dataset, indices_to_check(dataset, images))
        settings = self.depth_settings(depths, focals) if len(depths) else {}
        return replace(config, ground=None, **settings)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        yield from super().check_labels(images, dataset)
        ground = vars(self.config)["ground"]
        if ground is not None and (finding := _off_the_ground(images, ground)):
            yield f"{finding}, as this model assumes: start a run with --model.ground None."

    def _depths_and_focals(
        self, dataset: DetectionDataset, indices: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The depth of each object in these samples, and the focal lengths at the input size."""
        depths = []
        focals = []
        for sample in map(dataset.read, indices):
            height, width = self.size_for(sample.camera)
            projection = sample.camera.resized(width, height).projection()[None]
            centers = _solid(sample.instances.boxes)[None, :, :3]
            own = geometry.project_points(centers, projection)[0, :, 2]
            own = own[own > geometry.NEAR]
            depths.append(own)
            focals.append(geometry.intrinsics(projection)[0][0].expand(len(own), 2))
        return torch.cat(depths), torch.cat(focals)


def _solid(boxes: Tensor) -> Tensor:
    """Those of the boxes ``[N, 7]`` that are not placeholders."""
    return boxes[(boxes[:, 3:6] > 0).all(dim=1)]


def _off_the_ground(images: Sequence[Instances], ground: float) -> str | None:
    """Says how many of the images' boxes do not stand on the ground, unless nearly all do."""
    boxes = _solid(Instances.concatenate(images).boxes)
    heights = boxes[:, 5]
    gaps = boxes[:, 2] - heights / 2 - ground
    strays = int((gaps.abs() > MAX_GAP * heights).sum())
    if strays <= MAX_STRAYS * len(boxes):
        return None
    return f"{strays} of {len(boxes)} boxes do not stand on a ground at z = {ground:g}"
