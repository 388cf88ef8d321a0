"""Cars as ApolloCar3D has them: a mesh, a 6-DoF pose in the camera's frame, and 66 keypoints.

A mesh is in metres about its centre, with y up and z to the front. A pose is [roll, pitch, yaw, x,
y, z], and takes a vertex X to R_z(yaw)·R_y(pitch)·R_x(roll)·X + (x, y, z).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import dp_kernels
from diffpillars.geometry.camera import Camera
from diffpillars.geometry.scene import Scene, SceneObject

KEYPOINTS = 66
MIRRORED = (*range(57, -1, -1), 59, 58, 61, 60, 63, 62, 65, 64)  # each keypoint's opposite


class Mesh(NamedTuple):
    vertices: Tensor  # [V, 3], or [T, V, 3] for templates of one topology
    faces: Tensor  # [F, 3], counted from 0

    def matches(self, other: Self) -> bool:
        """To within what a file's rounding changes."""
        is_alike = self.vertices.shape == other.vertices.shape and self.faces.equal(other.faces)
        return is_alike and self.vertices.allclose(other.vertices, atol=0.01)


class Cars(NamedTuple):
    """One image's. A batch has one more axis, and pads with the id -1."""

    poses: Tensor  # [N, 6]
    ids: Tensor  # [N]: the car model
    scores: Tensor  # [N]
    areas: Tensor  # [N]: pixels
    outlines: Tensor  # [N, 4]: left, top, right and bottom
    keypoints: Tensor  # [N, 66, 3]: u, v and a confidence, which is 0 for one that is not seen
    vertices: Tensor  # [N, V, 3]: predicted meshes. V is 0 for labels

    @classmethod
    def of(cls, poses: Tensor, ids: Tensor, **known: Tensor) -> Self:
        """What is not `known` is zero, and scores are 1."""
        shapes = (), (4,), (KEYPOINTS, 3), (0, 3)
        blank = cls(poses, ids, torch.ones(len(ids)), *(torch.zeros(len(ids), *s) for s in shapes))
        return blank._replace(**known)

    @classmethod
    def stack(cls, images: Sequence[Self]) -> Self:
        """With at least one slot for each image."""
        slot = [field.new_zeros(1, *field.shape[1:]) for field in images[0]]
        columns = zip(cls._fields, zip(slot, *images, strict=True), strict=True)
        return cls(*(pad_sequence([*c], True, -(name == "ids"))[1:] for name, c in columns))

    def at(self, *index: Tensor | int | slice) -> Self:
        return type(self)(*(field[index] for field in self))

    def in_pixels(self, scale: Sequence[float], shift: Sequence[float]) -> Self:
        """With each (u, v) replaced by scale·(u, v) + shift."""
        a, b = torch.tensor([*scale, 1.0]), torch.tensor([*shift, 0.0])
        corners = (self.outlines.view(-1, 2, 2) * a[:2] + b[:2]).sort(dim=1).values
        return self._replace(
            outlines=corners.flatten(1),
            keypoints=self.keypoints * a + b,
            areas=self.areas * abs(scale[0] * scale[1]),
        )

    def resized(self, old: Sequence[int], new: Sequence[int]) -> Self:
        """From an image of one (height, width) to the same at another."""
        scale = new[1] / old[1], new[0] / old[0]
        return self.in_pixels(scale, [(s - 1) / 2 for s in scale])

    def mirrored(self, width: int) -> Self:
        cars = self.in_pixels((-1, 1), (width - 1, 0))
        poses = cars.poses * torch.tensor([1, -1, -1, -1, 1, 1])
        return cars._replace(poses=poses, keypoints=cars.keypoints[:, MIRRORED])


def rotations(angles: Tensor) -> Tensor:
    """``[..., 3, 3]``, from roll, pitch and yaw."""
    (cr, cp, cy), (sr, sp, sy) = angles.cos().unbind(-1), angles.sin().unbind(-1)
    entries = (
        *(cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr),
        *(sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr),
        *(-sp, cp * sr, cp * cr),
    )
    return torch.stack(entries, dim=-1).unflatten(-1, (3, 3))


def posed(vertices: Tensor, poses: Tensor) -> Tensor:
    """Meshes ``[..., V, 3]`` in the camera's frame."""
    poses = poses.to(vertices.dtype)
    return vertices @ rotations(poses[..., :3]).mT + poses[..., None, 3:]


def unposed(vertices: Tensor, poses: Tensor) -> Tensor:
    poses = poses.to(vertices.dtype)
    return (vertices - poses[..., None, 3:]) @ rotations(poses[..., :3])


def in_own_frame(camera: Camera) -> Camera:
    """The same lens, for points in the camera's frame."""
    return replace(camera, position=(0, 0, 0), rotation=((1, 0, 0), (0, 1, 0), (0, 0, 1)))


def merged(vertices: Tensor, faces: Tensor) -> Mesh:
    """Meshes ``[N, V, 3]`` as one, whose face f belongs to mesh f // F."""
    starts = torch.arange(len(vertices), device=faces.device) * vertices.shape[1]
    return Mesh(vertices.flatten(0, 1), (faces + starts[:, None, None]).flatten(0, 1))


def seen_by(camera: Camera, mesh: Mesh) -> dp_kernels.MeshRaster:
    """``[H, W]``, of a mesh in the camera's frame."""
    projection = in_own_frame(camera).projection()[None].to(mesh.vertices.device)
    raster = dp_kernels.rasterize_meshes(*mesh, projection, camera.size)
    return dp_kernels.MeshRaster(*(field[0] for field in raster))


def normals(mesh: Mesh) -> Tensor:
    """``[F, 3]``: of each face, on the side that looks towards the origin."""
    a, b, c = mesh.vertices[mesh.faces].unbind(1)
    normal = torch.nn.functional.normalize(torch.linalg.cross(b - a, c - a), dim=1)
    return normal * -(normal * a).sum(dim=1, keepdim=True).sign()


def bounds(vertices: Tensor, camera: Camera) -> Tensor:
    """``[..., 4]``: the outlines of meshes in the camera's frame, cut to its image."""
    ahead = torch.cat([vertices[..., :2], vertices[..., 2:].clamp(min=0.1)], dim=-1)
    pixels = in_own_frame(camera).project(ahead)[..., :2].clamp(min=0)
    pixels = pixels.minimum(pixels.new_tensor([camera.width - 1, camera.height - 1]))
    return torch.cat([pixels.amin(dim=-2), pixels.amax(dim=-2)], dim=-1)


def as_scene(cars: Cars, camera: Camera, weights: str | None = None) -> Scene:
    """Upright boxes in the camera's world, with the size and the heading of the cars' meshes."""
    low, high = cars.vertices.aminmax(dim=1)
    to_world = torch.tensor(camera.rotation)
    centers = posed((low + high)[:, None] / 2, cars.poses)[:, 0] @ to_world
    ahead = rotations(cars.poses[:, :3].float())[..., 2] @ to_world
    sizes, yaws = (high - low)[:, [2, 0, 1]].clamp(min=1e-3), ahead[:, 1:2].atan2(ahead[:, :1])
    boxes = torch.cat([centers + torch.tensor(camera.position), sizes, yaws], dim=1)
    rows = zip(cars.scores.tolist(), boxes.tolist(), strict=True)
    return Scene(camera, (), tuple(SceneObject("car", *row) for row in rows), weights)
