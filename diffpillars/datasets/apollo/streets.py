"""Generated street scenes of the procedural cars, with all of ApolloCar3D's labels."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.datasets.apollo.base import CarDataset
from diffpillars.datasets.apollo.car_templates import TEMPLATES, procedural_templates
from diffpillars.datasets.apollo.labels import WHEELS
from diffpillars.datasets.fingerprint import make_fingerprint
from diffpillars.datasets.landmarks import Landmarks
from diffpillars.errors import InputError, require_range
from diffpillars.images import Size
from diffpillars.structures import Camera, Instances, Sample, meshes
from diffpillars.structures.camera import FORWARD_X
from diffpillars.structures.meshes import Mesh
from dp_kernels.convert import to_corners

SIZE = 320, 128  # width and height
# In metres.
EYE_HEIGHT = 1.9
LANE = 3.3
NEAREST = 6.0
FARTHEST = 30.0

MAX_CARS = 8
MIN_VISIBLE_SHARE = 0.3
SUPERSAMPLING = 2
# The colour of each `Part` other than the body.
PART_COLORS = (0.1, 0.14, 0.2), (0.05, 0.05, 0.05), (1, 1, 0.85), (0.9, 0.05, 0.05), (0.1, 0.1, 0.1)
BOX_FACES = (
    *((i, (i + 1) % 4, i + 4) for i in range(4)),
    *(((i + 1) % 4, (i + 1) % 4 + 4, i + 4) for i in range(4)),
    *((4, 5, 6), (4, 6, 7)),
)


@dataclass(frozen=True)
class Streets(CarDataset):
    """Random street scenes. Scene i depends only on the seed, the split's name and i."""

    count: int
    split: str = "train"
    seed: int = 0
    size: tuple[int, int] = SIZE  # width and height

    def __post_init__(self) -> None:
        require_range(self, 1, 2**62, "count")
        require_range(self, 0, 2**63, "seed")
        if not all(32 <= side <= 4096 for side in self.size):
            raise InputError(f"a street's sides must be from 32 to 4096, got {self.size}")

    @classmethod
    def for_training(cls, count: int, split: str, recipe: Any) -> Self:
        return cls(count, split, recipe.training.seed, recipe.model.image_size)

    def __len__(self) -> int:
        return self.count

    @property
    def templates(self) -> Mesh:  # type: ignore[override]
        return procedural_templates().mesh

    def landmarks(self) -> Landmarks:
        return Landmarks(procedural_templates().keypoints.expand(TEMPLATES, -1), WHEELS)

    @property
    def camera(self) -> Camera:
        width, height = self.size
        focal = (0.8 * width,) * 2
        return Camera(width, height, focal, (width / 2, 0.35 * height), (0, 0, 0), FORWARD_X)

    @cached_property
    def name(self) -> str:
        return f"streets/{self.split}"

    def source(self, index: int) -> Path:
        return Path(f"{self.split}_{index:06}.png")

    def annotations(self) -> list[Instances]:
        return [self[0].instances]  # all scenes follow one distribution

    def fingerprint(self) -> str:
        return make_fingerprint((self.seed, self.split), self.size)

    def __getitem__(self, index: int) -> Sample:
        from scipy.spatial.transform import Rotation  # slow to import

        if not 0 <= index < self.count:
            raise IndexError(index)
        rng = np.random.default_rng([self.seed, zlib.crc32(self.split.encode()), index])
        ids, boxes = _traffic(rng)
        sway = Rotation.from_euler("xyz", rng.normal(0, (0.01, 0.06, 0.01))).as_matrix()
        to_camera = torch.from_numpy(sway @ FORWARD_X).float()
        cos = boxes[:, 6].cos()
        sin = boxes[:, 6].sin()
        zero = 0 * boxes[:, 6]
        entries = [-sin, zero, cos, cos, zero, sin, zero, zero + 1, zero]
        axes = torch.stack(entries, dim=1).view(-1, 3, 3)  # from a mesh's frame to the world
        angles = torch.from_numpy(Rotation.from_matrix(to_camera @ axes).as_euler("xyz")).float()
        poses = torch.cat([angles, boxes[:, :3] @ to_camera.T], dim=1)

        blocks, colors = _surroundings(rng)
        around = meshes.merge_meshes(to_corners(blocks) @ to_camera.T, torch.tensor(BOX_FACES))
        face_colors = colors.repeat_interleave(len(BOX_FACES), dim=0)
        seed = rng.integers(2**32)
        labels = Instances.from_poses(poses, ids)
        while True:  # a car that is mostly hidden is taken away, so that every car has a label
            image, labels, shown = self._drawn(labels, around, face_colors, seed)
            if (shown >= MIN_VISIBLE_SHARE).all():
                return self._sample(image, self.camera, labels)
            labels = labels.select(shown >= MIN_VISIBLE_SHARE)

    def _drawn(
        self, labels: Instances, around: Mesh, around_colors: Tensor, seed: np.integer
    ) -> tuple[Tensor, Instances, Tensor]:
        """The image, the completed labels, and the approximate visible share of each car."""
        rng = np.random.default_rng(seed)
        templates = procedural_templates()
        camera = self.camera
        vertices = meshes.apply_poses(templates.vertices[labels.ids], labels.poses)
        own = meshes.merge_meshes(vertices, templates.faces)
        mesh = Mesh(
            torch.cat([own.vertices, around.vertices]),
            torch.cat([own.faces, around.faces + len(own.vertices)]),
        )
        fine_size = Size(SUPERSAMPLING * camera.height, SUPERSAMPLING * camera.width)
        raster = meshes.rasterize(camera.with_size(fine_size), mesh)

        paints = _tensor(rng.uniform(0.05, 0.9, (len(vertices), 1, 3)))
        paints = paints.lerp(paints.mean(dim=2, keepdim=True), 0.4)
        palettes = torch.cat([paints, _tensor(PART_COLORS).expand(len(paints), -1, -1)], dim=1)
        colors = palettes.take_along_dim(templates.parts[labels.ids, :, None], dim=1).flatten(0, 1)
        sun = F.normalize(_tensor((rng.normal(0, 0.7), -1, rng.normal(-0.3, 0.6))), dim=0)
        light = 0.6 + 0.5 * (meshes.face_normals(mesh) @ sun).clamp(min=0)[:, None]
        sky = _tensor([rng.uniform((0.55, 0.7, 0.8), (0.8, 0.85, 1))])
        table = torch.cat([sky, torch.cat([colors, around_colors]) * light])
        fine = table.index_select(0, raster.face.flatten() + 1).view(*raster.face.shape, 3)
        image = F.avg_pool2d(fine.movedim(-1, 0)[None], SUPERSAMPLING)[0]
        noise = rng.random(image.shape[1:], dtype=np.float32)
        image = (image + 0.04 * (torch.from_numpy(noise) - 0.5)).clamp(0, 1)

        pixels = torch.bincount(raster.face.flatten() + 1, minlength=len(table))[1:]
        car_pixels = pixels[: len(own.faces)].view(-1, len(templates.faces))
        areas = car_pixels.sum(dim=1) / SUPERSAMPLING**2
        boxes_2d = meshes.project_meshes(vertices, camera)
        u, v, depth = meshes.at_origin(camera).project(vertices[:, templates.keypoints]).unbind(-1)
        row = ((v + 0.5) * SUPERSAMPLING).floor().long()
        column = ((u + 0.5) * SUPERSAMPLING).floor().long()
        inside = (row >= 0) & (row < fine_size.height) & (column >= 0) & (column < fine_size.width)
        nearest = raster.depth[row.where(inside, 0), column.where(inside, 0)]
        is_seen = inside & (nearest > depth - 0.3)
        keypoints = torch.stack([u, v, torch.ones_like(u)], dim=-1) * is_seen[..., None]
        filled = areas / (0.75 * (boxes_2d[:, 2:] - boxes_2d[:, :2] + 1).prod(dim=1))
        return image, replace(labels, areas=areas, boxes_2d=boxes_2d, keypoints=keypoints), filled


def _tensor(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32))


def _traffic(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Random cars' template ids and boxes, with the camera at the origin. Most keep to a lane."""
    count = rng.integers(3, MAX_CARS + 1)
    ids = torch.from_numpy(rng.integers(TEMPLATES, size=count))
    x = rng.uniform(NEAREST, FARTHEST, count)
    y = np.clip(rng.integers(-2, 3, count) * LANE + rng.normal(0, 0.5, count), -x / 2, x / 2)
    is_oncoming = rng.random(count) < np.where(y > LANE / 2, 0.8, 0.1)
    spread = np.where(rng.random(count) < 0.15, 0.8, 0.12)
    yaw = np.where(is_oncoming, math.pi, 0.0) + rng.normal(0, spread)
    sizes = 2 * procedural_templates().vertices[ids].amax(dim=1)[:, [2, 0, 1]]
    boxes = _tensor(np.column_stack([x, y, sizes[:, 2] / 2 - EYE_HEIGHT, sizes, yaw]))
    roomy = boxes + _tensor((0, 0, 0, 0.6, 0.4, 0, 0))
    kept = dp_kernels.nms_bev(roomy, torch.zeros(len(ids)), 0.0)
    return ids[kept], boxes[kept]


def _surroundings(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Boxes and their colours: the verge, the road, its markings, buildings, and low clutter."""
    edge = 3.2 * LANE
    grey = rng.uniform(0.2, 0.45)
    rows = []

    def add(x: float, y: float, dx: float, dy: float, dz: float, color: ArrayLike) -> None:
        z = dz / 2 - EYE_HEIGHT - 0.03
        rows.append((x, y, z, dx, dy, dz, 0, *np.broadcast_to(color, 3)))

    add(152, 0, 300, 400, 0.01, rng.uniform(0.2, 0.5, 3))
    add(152, 0, 300, 2 * edge, 0.02, grey)
    for lane, x in product(np.arange(-1.5, 2), np.arange(rng.uniform(4, 10), 60, 7)):
        add(x, lane * LANE, 3, 0.15, 0.03, 0.8)
    for side, x in product((-1, 1), range(18, 110, 12)):
        color = rng.uniform(0.3, 0.7) + rng.normal(0, 0.06, 3)
        add(x, side * (edge + rng.uniform(7, 11)), 11, 8, rng.uniform(3, 14), color)
    for side in rng.choice((-1, 1), 6):
        x = rng.uniform(14, 50)
        y = side * (edge + rng.uniform(1, 3))
        dx, dy, dz = rng.uniform(0.2, (3, 1.5, 2.5))
        add(x, y, dx, dy, dz, rng.uniform(0.1, 0.9, 3))
    table = _tensor(rows)
    return table[:, :7], table[:, 7:]
