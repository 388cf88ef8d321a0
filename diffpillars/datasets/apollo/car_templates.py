"""Procedural cars of one topology, in place of ApolloCar3D's meshes, which cannot be shipped.

Each is a deformed cube of 15 × 15 squares a side, with GSNet's 1,352 vertices and 2,700 faces.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffpillars.structures.meshes import Mesh, cube_surface

TEMPLATES = 79
CELLS = 15
CLEARANCE = 0.22
WHEEL_RADIUS = 0.36
AXLES = 3.0, 12.0  # in cells from the tail


class Part(IntEnum):
    BODY = 0
    GLASS = 1
    TYRE = 2
    HEADLAMP = 3
    TAIL_LAMP = 4
    GRILLE = 5


class Style(NamedTuple):
    length: float
    width: float
    height: float
    belt: float  # the height of the bonnet, and of the windows' sills
    cabin: tuple[float, float, float, float]  # from the tail: its foot, its roof's ends, its foot


STYLES = (
    Style(4.7, 1.8, 1.43, 0.92, (0.15, 0.32, 0.58, 0.75)),  # saloon
    Style(4.0, 1.72, 1.5, 0.95, (0.0, 0.14, 0.56, 0.76)),  # hatchback
    Style(4.7, 1.92, 1.75, 1.1, (0.0, 0.09, 0.6, 0.74)),  # SUV
    Style(5.0, 1.95, 2.05, 1.2, (-0.03, 0.02, 0.76, 0.9)),  # van
    Style(5.3, 1.95, 1.82, 1.12, (0.37, 0.42, 0.65, 0.77)),  # pickup
    Style(3.2, 1.55, 1.55, 0.95, (0.0, 0.1, 0.6, 0.84)),  # city car
    Style(4.4, 1.88, 1.22, 0.8, (0.08, 0.34, 0.5, 0.68)),  # coupé
)
# The left side's 29 keypoints from front to back, then the plates' left corners, as cube points.
SIDE = (
    *((10, 12, 15), (10, 9, 15), (14, 12, 15), (14, 9, 15), (13, 3, 15), (15, 3, 14)),
    *((15, 9, 13), (15, 3, 12), (15, 15, 12), (13, 15, 9), (15, 2, 10), (15, 14, 9), (15, 9, 9)),
    *((15, 7, 8), (15, 14, 7), (15, 2, 7), (15, 7, 6), (15, 9, 5), (15, 14, 5), (15, 2, 5)),
    *((15, 3, 3), (15, 9, 2), (13, 15, 4), (13, 15, 1), (15, 3, 1), (14, 12, 0), (14, 8, 0)),
    *((13, 3, 0), (10, 10, 0)),
)
PLATES = (9, 7, 15), (9, 4, 15), (9, 7, 0), (9, 4, 0)


class Templates(NamedTuple):
    vertices: Tensor  # [79, 1352, 3]
    faces: Tensor  # [2700, 3]
    parts: Tensor  # [79, 2700]: each face's `Part`
    keypoints: Tensor  # [66]: their vertices

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.vertices, self.faces)


@cache
def procedural_templates() -> Templates:
    """The 79 templates. The tensors are cached and shared, so do not modify them in place."""
    cube, triangles = cube_surface(CELLS)
    points = cube.numpy()
    rng = np.random.default_rng(0)
    squares = triangles.view(-1, 6)[:, [0, 1, 2, 5]].numpy()
    number = {tuple(point): i for i, point in enumerate(cube.tolist())}
    cars = [_car(points, squares, STYLES[i % len(STYLES)], rng) for i in range(TEMPLATES)]
    vertices = np.stack([car_vertices for car_vertices, _ in cars])
    parts = np.stack([car_parts for _, car_parts in cars])
    left = [number[point] for point in (*SIDE, *PLATES)]
    right = [number[CELLS - x, y, z] for x, y, z in (*SIDE, *PLATES)]
    plates = np.column_stack([left[len(SIDE) :], right[len(SIDE) :]]).flatten()
    keypoints = np.array([*left[: len(SIDE)], *right[len(SIDE) - 1 :: -1], *plates])
    return Templates(
        torch.from_numpy(vertices.astype(np.float32)),
        triangles,
        torch.from_numpy(parts),
        torch.from_numpy(keypoints),
    )


def _car(
    cube: np.ndarray, squares: np.ndarray, style: Style, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A random car of one style: its vertices, and each face's `Part`."""
    length, width, height, belt = np.multiply(style[:4], rng.uniform(0.94, 1.06, 4))
    cabin = np.add(style.cabin, rng.uniform(-0.02, 0.02, 4))
    across = 2 * cube[:, 0] / CELLS - 1
    up = cube[:, 1] / CELLS
    along = cube[:, 2] / CELLS
    bonnet = belt * np.interp(along, (0, 0.07, 0.75, 0.93, 1), (0.92, 1, 1, 0.9, 0.78))
    roof = bonnet + (height - belt) * np.interp(along, cabin, (0, 1, 1, 0))
    roof -= 0.05 * across**2
    from_axle = np.abs(cube[:, 2, None] - AXLES).min(axis=1) * length / CELLS
    tyre = WHEEL_RADIUS - np.sqrt(np.clip(WHEEL_RADIUS**2 - from_axle**2, 0, None))
    floor = np.where(np.abs(across) > 0.7, np.minimum(tyre, CLEARANCE), CLEARANCE)
    y = floor + up * (roof - floor)
    cabin_taper = 1 - 0.22 * np.clip((y - belt) / (height - belt), 0, 1)
    end_taper = 1 - 0.12 * (2 * along - 1) ** 6
    taper = cabin_taper * end_taper
    bulge = 1 - 0.05 * across**4 - 0.03 * (2 * up - 0.8) ** 2
    vertices = np.column_stack([across * taper * width / 2, y, (along - 0.5) * bulge * length])

    side, rise, place = (cube[squares].mean(axis=1) / CELLS).T
    level = y[squares].mean(axis=1)
    side = np.abs(2 * side - 1)
    off_axle = from_axle[squares].mean(axis=1)
    is_end = np.abs(place - 0.5) == 0.5
    is_lamp = (side > 0.4) & (level > 0.55 * belt)
    is_pillar = (side > 0.85) & (rise > 0.93) | (np.abs(place - cabin[1:3].mean()) < 0.02)
    rules = {
        Part.TYRE: (side > 0.7) & (np.hypot(off_axle, level - WHEEL_RADIUS) < WHEEL_RADIUS + 0.04),
        Part.GLASS: (level > belt + 0.04) & (level < height - 0.12) & ~is_pillar,
        Part.HEADLAMP: is_end & is_lamp & (place == 1),
        Part.TAIL_LAMP: is_end & is_lamp & (level < belt),
        Part.GRILLE: (place == 1) & (side < 0.4) & (rise > 0.3) | (rise == 0),
    }
    center = (vertices.max(axis=0) + vertices.min(axis=0)) / 2
    return vertices - center, np.select(list(rules.values()), list(rules), Part.BODY).repeat(2)
