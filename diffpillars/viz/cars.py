"""Cars' meshes over their image, and from above."""

import torch
from matplotlib import colormaps
from torch import Tensor

from diffpillars.geometry import Camera, cars
from diffpillars.geometry.cars import Cars, Mesh
from dp_kernels import rasterize_meshes

OPACITY, PLAN_SIDE = 0.75, 640
FAINTEST = 0.2  # of the best score. BAAM cuts none, so its results end in a tail of guesses


def _confident(found: Cars) -> Cars:
    return found.at(found.scores >= FAINTEST * max(found.scores.tolist(), default=0))


def _painted(picture: Tensor, face: Tensor, mesh: Mesh, count: int, light: Tensor) -> Tensor:
    hues = torch.tensor([colormaps["tab10"](i % 10)[:3] for i in range(count)]).float().view(-1, 3)
    shade = 0.35 + 0.65 * (cars.normals(mesh) @ light).abs()
    colors = hues.repeat_interleave(len(shade) // max(count, 1), dim=0) * shade[:, None]
    picture, is_car = picture.clone(), face >= 0
    picture[:, is_car] = picture[:, is_car].lerp(colors[face[is_car]].T, OPACITY)
    return picture


def overlay(image: Tensor, camera: Camera, found: Cars, faces: Tensor) -> Tensor:
    found = _confident(found)
    mesh = cars.merged(cars.posed(found.vertices, found.poses), faces)
    face = cars.seen_by(camera, mesh).face
    return _painted(image, face, mesh, len(found.ids), torch.tensor([0.3, 0.7, 0.65]))


def from_above(camera: Camera, found: Cars, faces: Tensor, true: Cars | None = None) -> Tensor:
    """The camera is at the bottom. Lines lie 10 m apart, and black dots mark the `true` centres."""
    found = _confident(found)
    mesh = cars.merged(cars.posed(found.vertices, found.poses), faces)
    centers = torch.cat([each.poses[:, 3:] for each in (found, true) if each])
    reach = max([20, *(1.1 * centers[:, 2] + 4).tolist(), *(2 * centers[:, 0].abs() + 8).tolist()])
    scale, far = PLAN_SIDE / reach, 100 * reach  # an eye so far above sees all but in parallel
    rows = [[scale, 0, 0, PLAN_SIDE / 2], [0, 0, -scale, PLAN_SIDE - 1], [0, 1 / far, 0, 1]]
    projection = torch.tensor(rows, dtype=torch.float64)
    face = rasterize_meshes(*mesh, projection[None], (PLAN_SIDE,) * 2).face[0]

    steps = torch.arange(PLAN_SIDE)
    x, z = (steps - PLAN_SIDE / 2) / scale, (PLAN_SIDE - 1 - steps[:, None]) / scale
    column = x * camera.focal[0] + camera.principal[0] * z
    is_in_view = (column >= 0) & (column <= camera.width * z)
    is_line = (x % 10 * scale < 1) | (z % 10 * scale < 1)
    picture = (0.9 + 0.1 * is_in_view - 0.15 * is_line).expand(3, -1, -1)
    picture = _painted(picture, face, mesh, len(found.ids), torch.tensor([0.3, 0.9, 0.3]))
    for true_x, _, true_z in true.poses[:, 3:].tolist() if true else ():
        picture[:, torch.hypot(x - true_x, z - true_z) * scale < 3.5] = 0
    return picture
