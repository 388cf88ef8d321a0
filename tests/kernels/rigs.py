"""Six cameras on a car, for tests and benchmarks. Its frame has x forward, y left and z up."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from dp_kernels import feature_projection

IMAGE = 256, 704  # BEVDet's input: 1600 x 900 scaled by 0.44, and cut to its lower 256 rows


class Rig(NamedTuple):
    intrinsics: Tensor  # [6, 3, 3], of the 1600 x 900 images
    to_car: Tensor  # [6, 4, 4], from each camera's frame

    def image_transform(self, degrees: float = 0.0) -> Tensor:
        """From the full image to the network's input, which is turned about its centre."""
        crop = torch.tensor([[0.44, 0, 0], [0, 0.44, -140], [0, 0, 1]], dtype=torch.float64)
        centre = torch.eye(3, dtype=torch.float64)
        centre[:2, 2] = torch.tensor([IMAGE[1] - 1, IMAGE[0] - 1]) / 2
        return centre @ turn(degrees) @ centre.inverse() @ crop

    def projection(self, stride: float, degrees: float = 0.0) -> Tensor:
        """Float64 ``[6, 3, 4]``."""
        intrinsics = self.image_transform(degrees) @ self.intrinsics
        return feature_projection(intrinsics, self.to_car.inverse(), stride)


def turn(degrees: float) -> Tensor:
    return torch.tensor(Rotation.from_euler("z", degrees, degrees=True).as_matrix())


def _rig(intrinsics: list[Any], rotations: Rotation, places: list[Any]) -> Rig:
    to_car = torch.eye(4, dtype=torch.float64).repeat(6, 1, 1)
    to_car[:, :3, :3], to_car[:, :3, 3] = torch.tensor(rotations.as_matrix()), torch.tensor(places)
    return Rig(torch.tensor(intrinsics, dtype=torch.float64), to_car)


def nuscenes_rig(folder: Path) -> Rig:
    cameras = json.loads((folder / "rig.json").read_text()).values()
    intrinsics, quaternions, places = (
        [camera[key] for camera in cameras] for key in ("intrinsics", "rotation", "translation")
    )
    return _rig(intrinsics, Rotation.from_quat(quaternions, scalar_first=True), places)


def nominal_rig() -> Rig:
    """A rig of the same kind in round numbers, whose cameras are a little off level."""
    headings = 0, -55, -110, 180, 110, 55
    lenses = [[[f, 0, 810], [0, f, 490], [0, 0, 1]] for f in (1260, 1260, 1260, 810, 1260, 1260)]
    rotations = Rotation.from_euler("ZXZ", [(x - 90, -90.6, 0.4) for x in headings], degrees=True)
    places = [(1 + math.cos(x) / 2, math.sin(x) / 2, 1.5) for x in map(math.radians, headings)]
    return _rig(lenses, rotations, places)
