"""The transform of CaDDN's release, whose depth head is not told the focal length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from diffpillars.structures import Batch, Camera, Sample, Size, collate
from diffpillars.structures.batch import require_samples
from diffpillars.structures.geometry import KITTI_FOCAL, KITTI_FOCALS, intrinsics
from diffpillars.transforms.augment import cropped
from diffpillars.transforms.base import Transform
from diffpillars.transforms.resampling import moved_projections, resampled, sides_of

MAX_AREA = 4  # of an input, in units of width × height


@dataclass(frozen=True, kw_only=True)
class KeepFocal(Transform):
    """Scales an image to KITTI's focal length, up to four times the area of width × height.

    KITTI's own images keep their sizes. A batch is padded to its largest image.
    """

    width: int
    height: int
    any_size = True

    def size(self, camera: Camera) -> Size:
        width: float = camera.width
        height: float = camera.height
        low, high = KITTI_FOCALS
        if not all(low < focal < high for focal in camera.focal):
            width *= KITTI_FOCAL / camera.focal[0]
            height *= KITTI_FOCAL / camera.focal[1]
        shrinkage = min(1, math.sqrt(MAX_AREA * self.width * self.height / (height * width)))
        return Size(max(round(shrinkage * height), 2), max(round(shrinkage * width), 2))

    def collate(self, samples: Sequence[Sample], classes: Sequence[str]) -> Batch:
        require_samples(samples)
        scaled = [replace(each, edit=None).resized(self.size(each.camera)) for each in samples]
        width = max(sample.camera.width for sample in scaled)
        height = max(sample.camera.height for sample in scaled)
        padded = [cropped(sample, 0, 0, width, height) for sample in scaled]
        return collate(padded, classes, lambda camera: camera.size)

    def exported_fit(self) -> nn.Module:
        return _ToKittiFocal(MAX_AREA * self.width * self.height)


class _ToKittiFocal(nn.Module):
    """`KeepFocal.fit` for a batch of one image, with the focal lengths that its projection has."""

    def __init__(self, max_pixels: int) -> None:
        super().__init__()
        self.max_pixels = max_pixels

    def forward(self, images: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
        given = sides_of(images)
        focals = intrinsics(projections)[0].flatten()
        low, high = KITTI_FOCALS
        is_kittis = ((focals > low) & (focals < high)).all()
        scaled = torch.where(is_kittis, given, given * KITTI_FOCAL / focals)
        shrinkage = (self.max_pixels / (scaled[0] * scaled[1])).sqrt().clamp(max=1)
        shown = (shrinkage * scaled).round().clamp(min=2)
        width, height = shown.long().tolist()
        torch._check(width >= 2)  # tracing cannot see the clamp
        torch._check(height >= 2)

        scale = shown / given
        shift = (scale - 1) / 2
        first = torch.zeros_like(shown)
        fitted = resampled(images, Size(height, width), scale, shift, first, shown - 1)
        return fitted, moved_projections(projections, scale, shift)
