"""Triangle meshes, and their 6-DoF poses in a camera's frame.

A mesh is in metres about its centre, with y up and z to the front. A pose is [roll, pitch, yaw, x,
y, z], and takes a vertex X to R_z(yaw)·R_y(pitch)·R_x(roll)·X + (x, y, z).
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor

import dp_kernels
from diffpillars.structures.camera import Camera
from diffpillars.structures.geometry import extrinsics


class Mesh(NamedTuple):
    vertices: Tensor  # [V, 3], or [T, V, 3] for T templates that share their faces
    faces: Tensor  # [F, 3], counted from 0

    @property
    def counts(self) -> tuple[int, int, int]:
        """The number of templates, and each one's number of vertices and of faces."""
        return self.vertices.shape[0], self.vertices.shape[1], len(self.faces)

    def matches(self, other: Self) -> bool:
        """Whether two meshes are equal, but for the rounding that saving them causes."""
        is_alike = self.vertices.shape == other.vertices.shape and self.faces.equal(other.faces)
        return is_alike and self.vertices.allclose(other.vertices, atol=0.01)


def cube_surface(cells: int) -> Mesh:
    """A closed cube of `cells` × `cells` squares a side, whose integer vertices start at 0.

    Faces wind outwards, and a square with the corners a, b, c and d is (a, b, c), then (a, c, d).
    """
    lattice = product(range(cells + 1), repeat=3)
    points = torch.tensor([point for point in lattice if 0 in point or cells in point])
    number = torch.zeros((cells + 1,) * 3, dtype=torch.int64)
    number[*points.T] = torch.arange(len(points))
    sheets = []
    for axis, end in product(range(3), (0, cells)):
        sheet = number.movedim((axis, (axis + 1) % 3), (0, 1))[end]
        if end == 0:  # the opposite side winds the other way
            sheet = sheet.T
        corners = sheet[:-1, :-1], sheet[1:, :-1], sheet[1:, 1:], sheet[:-1, 1:]
        sheets.append(torch.stack(corners, dim=-1).view(-1, 4))
    return Mesh(points, torch.cat(sheets)[:, [0, 1, 2, 0, 2, 3]].view(-1, 3))


def rotation_matrices(angles: Tensor) -> Tensor:
    """Rotation matrices ``[..., 3, 3]``, from roll, pitch and yaw ``[..., 3]``."""
    cr, cp, cy = angles.cos().unbind(-1)
    sr, sp, sy = angles.sin().unbind(-1)
    entries = (
        *(cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr),
        *(sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr),
        *(-sp, cp * sr, cp * cr),
    )
    return torch.stack(entries, dim=-1).unflatten(-1, (3, 3))


def apply_poses(vertices: Tensor, poses: Tensor) -> Tensor:
    """Moves meshes ``[..., V, 3]`` from their own frames into the camera's."""
    poses = poses.to(vertices.dtype)
    return vertices @ rotation_matrices(poses[..., :3]).mT + poses[..., None, 3:]


def undo_poses(vertices: Tensor, poses: Tensor) -> Tensor:
    """The inverse of `apply_poses`."""
    poses = poses.to(vertices.dtype)
    return (vertices - poses[..., None, 3:]) @ rotation_matrices(poses[..., :3])


def at_origin(camera: Camera) -> Camera:
    """A camera with the same intrinsics, which projects points given in the camera's frame."""
    return replace(camera, position=(0, 0, 0), rotation=((1, 0, 0), (0, 1, 0), (0, 0, 1)))


def merge_meshes(vertices: Tensor, faces: Tensor) -> Mesh:
    """Meshes ``[N, V, 3]`` of F faces each as one mesh, whose face f belongs to mesh f // F."""
    offsets = torch.arange(len(vertices), device=faces.device) * vertices.shape[1]
    return Mesh(vertices.flatten(0, 1), (faces + offsets[:, None, None]).flatten(0, 1))


def rasterize(camera: Camera, mesh: Mesh) -> dp_kernels.MeshRaster:
    """The nearest face and its depth at each pixel ``[H, W]``, for a mesh in the camera's frame."""
    projection = at_origin(camera).projection()[None].to(mesh.vertices.device)
    raster = dp_kernels.rasterize_meshes(*mesh, projection, camera.size)
    return dp_kernels.MeshRaster(*(field[0] for field in raster))


def face_normals(mesh: Mesh) -> Tensor:
    """``[F, 3]``: each face's unit normal, on the side that looks towards the origin."""
    a, b, c = mesh.vertices[mesh.faces].unbind(1)
    normal = torch.nn.functional.normalize(torch.linalg.cross(b - a, c - a), dim=1)
    return normal * -(normal * a).sum(dim=1, keepdim=True).sign()


def project_meshes(vertices: Tensor, camera: Camera) -> Tensor:
    """``[..., 4]``: the 2D boxes of meshes in the camera's frame, clipped to its image."""
    ahead = torch.cat([vertices[..., :2], vertices[..., 2:].clamp(min=0.1)], dim=-1)
    pixels = at_origin(camera).project(ahead)[..., :2].clamp(min=0)
    pixels = pixels.minimum(pixels.new_tensor([camera.width - 1, camera.height - 1]))
    return torch.cat([pixels.amin(dim=-2), pixels.amax(dim=-2)], dim=-1)


def upright_boxes(vertices: Tensor, poses: Tensor, projections: Tensor) -> Tensor:
    """``[B, N, 7]``: world boxes with the centre, size and heading of meshes ``[B, N, V, 3]``."""
    bounds = vertices.aminmax(dim=-2)
    low = bounds.min.double()
    high = bounds.max.double()
    poses = poses.double()
    to_world, eye = extrinsics(projections)
    centers = apply_poses((low + high)[..., None, :] / 2, poses)[..., 0, :] @ to_world + eye
    ahead = rotation_matrices(poses[..., :3])[..., 2] @ to_world
    sizes = (high - low).roll(1, -1).clamp(min=1e-3)  # a mesh's z, x and y
    yaws = ahead[..., 1:2].atan2(ahead[..., :1])
    return torch.cat([centers, sizes, yaws], dim=-1).float()
