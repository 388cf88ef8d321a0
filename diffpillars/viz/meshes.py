"""Predicted meshes over their image, and from above."""

from typing import NamedTuple

import torch
from torch import Tensor

from diffpillars.structures import Instances, Prediction, Sample, meshes
from diffpillars.structures.meshes import Mesh
from dp_kernels import rasterize_meshes

OPACITY = 0.75
HUES = 0, 1, 2, 4, 9, 6, 8, 5, 7  # of matplotlib's tab10
PLAN_SIDE = 640  # of the picture from above, in pixels
MIN_RELATIVE_SCORE = 0.2  # of the best score. BAAM's results end in a long tail of weak guesses


class MarkedCars(NamedTuple):
    """An image's found cars, and the mistakes that a figure points out."""

    prediction: Prediction
    is_marked: Tensor  # [N] bool, for each found car
    is_missed: Tensor  # [M] bool, for each true car


def confident_cars(found: Instances) -> Tensor:
    """A mask ``[N]`` of the cars that score high enough to be drawn."""
    best_score = max(found.scores.tolist(), default=0)
    return found.scores >= MIN_RELATIVE_SCORE * best_score


def car_color(index: int) -> tuple[float, float, float]:
    """The colour of an image's car. None is red, which marks mistakes."""
    from matplotlib import colormaps  # slow to import

    return colormaps["tab10"](HUES[index % len(HUES)])[:3]


def _confident(prediction: Prediction) -> tuple[Instances, Mesh]:
    """The objects that are drawn, and their meshes as one, in the camera's frame."""
    found = prediction.instances
    faces = prediction.faces
    assert faces is not None
    found = found.select(confident_cars(found))
    return found, meshes.merge_meshes(meshes.apply_poses(found.vertices, found.poses), faces)


def _painted(picture: Tensor, face: Tensor, mesh: Mesh, count: int, light: Tensor) -> Tensor:
    """The picture with `count` shaded meshes over it. `face` is each pixel's face, or -1."""
    hues = torch.tensor([car_color(i) for i in range(count)]).float().view(-1, 3)
    shade = 0.35 + 0.65 * (meshes.face_normals(mesh) @ light).abs()
    colors = hues.repeat_interleave(len(shade) // max(count, 1), dim=0) * shade[:, None]
    picture = picture.clone()
    is_car = face >= 0
    picture[:, is_car] = picture[:, is_car].lerp(colors[face[is_car]].T, OPACITY)
    return picture


def overlay(sample: Sample, prediction: Prediction) -> Tensor:
    """The sample's image, with the meshes painted over it."""
    found, mesh = _confident(prediction)
    face = meshes.rasterize(sample.camera, mesh).face
    return _painted(sample.image, face, mesh, found.count, torch.tensor([0.3, 0.7, 0.65]))


def from_above(sample: Sample, prediction: Prediction, reach: float | None = None) -> Tensor:
    """A picture of the meshes from above, with the camera at the bottom.

    Lines lie 10 m apart, and black dots mark the true centres. `reach` is the picture's side in
    metres, which by default takes in all the cars.
    """
    found, mesh = _confident(prediction)
    camera = sample.camera
    poses = sample.instances.poses
    true_centers = torch.zeros(0, 3) if poses is None else poses[:, 3:]
    if reach is None:
        centers = torch.cat([found.poses[:, 3:], true_centers])
        depths = 1.1 * centers[:, 2] + 4
        widths = 2 * centers[:, 0].abs() + 8
        reach = max([20, *depths.tolist(), *widths.tolist()])
    scale = PLAN_SIDE / reach
    far = 100 * reach  # from so far above, the view is nearly orthographic
    rows = [[scale, 0, 0, PLAN_SIDE / 2], [0, 0, -scale, PLAN_SIDE - 1], [0, 1 / far, 0, 1]]
    projection = torch.tensor(rows, dtype=torch.float64)
    face = rasterize_meshes(*mesh, projection[None], (PLAN_SIDE, PLAN_SIDE)).face[0]

    steps = torch.arange(PLAN_SIDE)
    x = (steps - PLAN_SIDE / 2) / scale
    z = (PLAN_SIDE - 1 - steps[:, None]) / scale
    column = x * camera.focal[0] + camera.principal[0] * z
    is_in_view = (column >= 0) & (column <= camera.width * z)
    is_line = (x % 10 * scale < 1) | (z % 10 * scale < 1)
    ground = torch.where(is_in_view, 1.0, 0.9)
    picture = torch.where(is_line, ground - 0.15, ground).expand(3, -1, -1)
    picture = _painted(picture, face, mesh, found.count, torch.tensor([0.3, 0.9, 0.3]))
    for true_x, _, true_z in true_centers.tolist():
        picture[:, torch.hypot(x - true_x, z - true_z) * scale < 3.5] = 0
    return picture
