"""What a picture that shows only a part of CLEVR's frame can tell of its objects."""

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.clevr.layouts import HALF_SIZES
from diffpillars.datasets.clevr.records import NOMINAL_CAMERA
from diffpillars.structures import Camera, Prediction, Scene
from diffpillars.structures.geometry import project_boxes

MAX_CROP_SHARE = 0.95  # a picture that shows more of the frame counts as all of it
# These were chosen on generated validation scenes.
MIN_SHARE = 0.32  # a crop that shows less of the frame tells too little
MIN_SCORE = 0.6  # of an object in a crop
MIN_CUT_SCORE = 0.9  # of one that the crop's edge cuts
MAX_CUT_SIZE_GAP = 0.06
USUAL_SHARE = 0.7  # of a scene's objects, which must have CLEVR's sizes for the scene to have them


def frame_share(camera: Camera) -> float:
    """How much of the official frame a picture can show, by its angles of view."""
    view = np.divide(camera.size, camera.focal[::-1])
    whole_view = np.divide(NOMINAL_CAMERA.size, NOMINAL_CAMERA.focal[::-1])
    return float(np.minimum(view / whole_view, 1).prod())


def is_estimated_crop(camera: Camera) -> bool:
    return camera.estimated and frame_share(camera) < MAX_CROP_SHARE


def lie_inside(scene: Scene) -> Tensor:
    """Whether each object's box lies wholly in the picture."""
    size = scene.camera.size
    corners = project_boxes(scene.boxes[None], scene.camera.projection()[None], size)[0]
    first, last = corners.chunk(2, dim=1)
    return ((first > 0) & (last < torch.tensor([size.width, size.height]) - 1)).all(dim=1)


def size_gaps(boxes: Tensor) -> Tensor:
    """The logarithm of the growth that would give each box the nearer of CLEVR's two sizes."""
    sides = 2 * torch.tensor([*HALF_SIZES.values()])
    gaps = sides.log() - boxes[:, 3:6].log().mean(dim=1, keepdim=True)
    return gaps.take_along_dim(gaps.abs().argmin(dim=1, keepdim=True), dim=1)[:, 0]


def have_usual_sizes(scene: Scene, margin: float) -> bool:
    """Whether most objects in full view are within this share of one of CLEVR's two sizes."""
    gaps = size_gaps(scene.boxes[lie_inside(scene)])
    return bool((gaps.abs() < margin).float().mean() > USUAL_SHARE)


def without_doubtful_objects(found: Prediction) -> Prediction:
    """Drops a crop's doubtful objects. One that its edge cuts often gets a wrong box."""
    scene = found.scene
    if not is_estimated_crop(scene.camera):
        return found
    is_plausible = size_gaps(scene.boxes).abs() < MAX_CUT_SIZE_GAP
    is_clear = is_plausible & (scene.scores > MIN_CUT_SCORE)
    return found.select(torch.where(lie_inside(scene), scene.scores > MIN_SCORE, is_clear))
