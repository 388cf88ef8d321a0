"""Templates of one topology, made by shrinking a cube's surface onto each CAD model.

The models are open, and have seats and other inner parts. So the surface stops at a model's visual
hull, which is the space that lies within all of its silhouettes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.datasets.apollo.car_templates import CELLS
from diffpillars.datasets.pascal3d.mat_files import CadModel
from diffpillars.datasets.pascal3d.viewpoint import METRES, TO_MESH_FRAME
from diffpillars.structures import Camera
from diffpillars.structures.meshes import Mesh, cube_surface

VIEWS = (  # azimuth and elevation, in degrees
    *((azimuth, 0) for azimuth in range(0, 180, 15)),
    *((azimuth, 45) for azimuth in range(0, 360, 45)),
    (0, 89),
)
SIDE = 256  # of a silhouette, in pixels
DISTANCE = 50  # of its camera, in the model's diagonals
STEPS = 96  # along each vertex's way inwards, which makes a step about 1 cm


def make_templates(models: Sequence[CadModel]) -> tuple[Mesh, Tensor]:
    """The templates, in metres and ready to pose, and each keypoint's nearest vertex ``[T, 12]``.

    A keypoint that a model lacks gets the vertex -1.
    """
    cube, faces = cube_surface(CELLS)
    to_mesh_frame = torch.from_numpy(TO_MESH_FRAME).float()
    corners = (2 * cube / CELLS - 1) @ to_mesh_frame
    vertices = torch.stack([shrink_wrap(model.mesh, corners) for model in models])
    keypoints = torch.from_numpy(np.stack([model.keypoints for model in models])).float()
    nearest = (keypoints[:, :, None] - vertices[:, None]).norm(dim=-1).argmin(dim=-1)
    landmarks = nearest.where(keypoints.isfinite().all(dim=-1), -1)
    return Mesh(METRES * vertices @ to_mesh_frame.T, faces), landmarks


def shrink_wrap(mesh: Mesh, cube: Tensor) -> Tensor:
    """Moves points ``[V, 3]`` of the cube from -1 to 1 onto the visual hull of a mesh with z up.

    Each starts on the mesh's bounding box, and goes towards a line along the box's middle.
    """
    low, high = mesh.vertices[mesh.faces.flatten()].aminmax(dim=0)
    center = (low + high) / 2
    half = (high - low) / 2
    spine = (half - half.median()).clamp(min=0)
    starts = cube * half
    ends = cube * spine
    ways = starts[:, None].lerp(ends[:, None], torch.linspace(0, 1, STEPS)[:, None])
    inside = _in_visual_hull(Mesh(mesh.vertices - center, mesh.faces), ways, 2 * float(half.norm()))
    inside[:, -1] = True  # a point that meets nothing stops at the line
    return center + ways[torch.arange(len(cube)), inside.byte().argmax(dim=1)]


def _in_visual_hull(mesh: Mesh, points: Tensor, diagonal: float) -> Tensor:
    """Which points ``[..., 3]`` lie in every silhouette. All must be within the mesh's box."""
    inside = torch.ones(points.shape[:-1], dtype=torch.bool)
    focal = 0.95 * SIDE * DISTANCE
    front = Camera.look_at((0, -DISTANCE * diagonal, 0), focal=focal, width=SIDE, height=SIDE)
    for camera in (front.orbit(*angles) for angles in VIEWS):
        drawn = dp_kernels.rasterize_meshes(*mesh, camera.projection()[None], camera.size)
        # Without a margin of a pixel, rounding would shrink the hull.
        (mask,) = F.max_pool2d(drawn.silhouette.float(), 3, 1, 1)
        # Each column is filled between its ends, which closes windows that have no glass.
        filled = (mask.cumsum(dim=0) > 0) & (mask.flip(0).cumsum(dim=0).flip(0) > 0)
        u, v, _ = camera.project(points).round().long().unbind(-1)
        inside &= filled[v, u]
    return inside
