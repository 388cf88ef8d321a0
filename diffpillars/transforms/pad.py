"""The transform of MonoFlex's release."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.runtime.constants import constant
from diffpillars.structures import Batch, Camera, Sample, Size, collate
from diffpillars.structures.batch import require_samples
from diffpillars.transforms.augment import cropped
from diffpillars.transforms.base import Framed, Transform
from diffpillars.transforms.resampling import moved_projections, resampled, sides_of


@dataclass(frozen=True, kw_only=True)
class Pad(Transform):
    """Centres an image on a black input of one size, and shrinks it only if it does not fit.

    Its extra "windows", ``[B, 4]``, is each image's 2D box within the input.
    """

    width: int
    height: int
    any_size = True

    def size(self, camera: Camera) -> Size:
        return camera.size.scaled(min(1, self.height / camera.height, self.width / camera.width))

    def collate(self, samples: Sequence[Sample], classes: Sequence[str]) -> Batch:
        require_samples(samples)
        padded = []
        windows = []
        for sample in samples:
            sample = replace(sample, edit=None).resized(self.size(sample.camera))
            left, top, right, bottom = self._window(sample.camera.size)
            padded.append(cropped(sample, -left, -top, self.width, self.height))
            windows.append((left, top, right, bottom))
        batch = collate(padded, classes, self.size)
        return batch._replace(extras={**batch.extras, "windows": torch.tensor(windows).float()})

    def frame(self, images: Tensor, projections: Tensor) -> Framed:
        """The batch, centred on the black input.

        It computes with float64 (u, v) tensors, so that one exported graph serves any size.
        """
        given = sides_of(images)
        wanted = constant((self.width, self.height), images.device, torch.float64)
        shown = (given * (wanted / given).amin(dim=0).clamp(max=1)).round().clamp(min=1)
        first = ((wanted - shown) / 2).floor()  # the first input pixel that the image covers
        last = first + shown - 1
        scale = shown / given
        shift = first + (scale - 1) / 2

        size = Size.of(images)
        is_any_size = torch.onnx.is_in_onnx_export()
        if not is_any_size and size.height <= self.height and size.width <= self.width:
            left, top, right, bottom = self._window(size)
            framed = F.pad(images, (left, self.width - 1 - right, top, self.height - 1 - bottom))
        else:
            framed = resampled(images, Size(self.height, self.width), scale, shift, first, last)

        projections = moved_projections(projections, scale, shift)
        windows = torch.cat([first, last]).float().expand(images.shape[0], -1)
        return Framed(framed, projections, {"windows": windows}, scale, shift)

    def _window(self, size: Size) -> tuple[int, int, int, int]:
        """The 2D box of an image of this size in the middle of the input."""
        left = (self.width - size.width) // 2
        top = (self.height - size.height) // 2
        return left, top, left + size.width - 1, top + size.height - 1
