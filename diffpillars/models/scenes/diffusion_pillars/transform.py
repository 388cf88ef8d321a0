"""How DiffusionPillars fits a picture to its networks."""

import math
from dataclasses import dataclass

from torch import Tensor

from diffpillars.datasets.clevr.records import FOCAL_PER_WIDTH
from diffpillars.models.scenes.diffusion_pillars.pictures.plain_picture import PlainPicture
from diffpillars.models.scenes.diffusion_pillars.sizes import (
    MAX_ASPECT,
    SIZE_STEP,
    check_shape,
    working_size,
)
from diffpillars.structures import Camera, Size
from diffpillars.transforms import Transform

MAX_SIDE = 4  # of an input that is scaled to CLEVR's focal length, in widths of `image_size`


@dataclass(frozen=True)
class WorkingSize(Transform):
    """Scales a picture to a width, and keeps its shape.

    Where CLEVR is known to be meant, it gives objects the size that they had in training instead,
    after it has cut off the picture's margins and restored CLEVR's tones.
    """

    width: int
    is_for_clevr: bool

    def expects_clevr(self, camera: Camera) -> bool:
        """Other weights that are given a camera may have learned any kind of picture."""
        return self.is_for_clevr or camera.estimated

    def size(self, camera: Camera) -> Size:
        usual = working_size(camera.size, self.width)  # which refuses a picture that is too long
        if not self.expects_clevr(camera):
            return usual
        width = self._side_at_clevrs_focal(camera.width, camera.focal[0])
        height = self._side_at_clevrs_focal(camera.height, camera.focal[1])
        least = SIZE_STEP * math.ceil(max(height, width, 1) / MAX_ASPECT / SIZE_STEP)
        return Size(max(height, least), max(width, least))

    def fit(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        check_shape(camera.size)
        if not self.expects_clevr(camera):
            return super().fit(image, camera)
        picture = PlainPicture.of(image)
        return super().fit(picture.image, picture.own_camera(camera))

    def _side_at_clevrs_focal(self, side: int, focal: float) -> int:
        widths = min(FOCAL_PER_WIDTH * side / focal, MAX_SIDE)  # of a whole frame
        return SIZE_STEP * round(widths * (self.width / SIZE_STEP))
