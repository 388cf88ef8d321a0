"""Pascal3D+'s camera model, and its conversion to one camera an image and a pose for each car.

A CAD model has z up and its front at -y, and its bounding box has a diagonal of 1.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from diffpillars.structures import Camera

FOCAL = 3000  # in pixels, whatever the image's size
METRES = 5  # in one unit of the CAD models, which makes a car about 4.4 m long
TO_MESH_FRAME = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])  # to y up and z to the front
FIRST_PIXEL = 1  # the files count pixels as MATLAB does


class Viewpoint(NamedTuple):
    """One object's own camera, which looks at the CAD model's centre. Angles are in degrees.

    With the azimuth a, the elevation e, the distance d and the turn θ in the image's plane, it sees
    a CAD model's point X at:

        Y = diag(1, −1, −1) · R_z(θ) · R_x(e − 90°) · R_z(−a) · X + (0, 0, d)
        (u, v) = (px, py) + 3000 · (Y_x, Y_y) / Y_z
    """

    azimuth: float
    elevation: float
    theta: float  # the rotation in the image's plane
    distance: float  # in the CAD model's units
    px: float  # the pixel at which the model's centre appears
    py: float
    focal: float = 1
    viewport: float = FOCAL  # the focal length in pixels is focal × viewport

    def rotation(self) -> np.ndarray:
        """The rotation ``[3, 3]`` from the CAD model's frame to x right, y down and z forward."""
        from scipy.spatial.transform import Rotation  # slow to import

        angles = self.theta, self.elevation - 90, -self.azimuth
        return np.diag([1, -1, -1]) @ Rotation.from_euler("ZXZ", angles, degrees=True).as_matrix()

    def project(self, points: ArrayLike) -> np.ndarray:
        """The pixels ``[..., 2]`` of a CAD model's points ``[..., 3]``, counted as `px` is."""
        seen = np.add(np.asarray(points) @ self.rotation().T, (0, 0, self.distance))
        return np.add(
            (self.px, self.py), self.focal * self.viewport * seen[..., :2] / seen[..., 2:]
        )

    def pose(self, camera: Camera) -> list[float]:
        """The pose in which the image's camera sees nearly the same picture of the car's template.

        The object's camera is turned the shortest way onto the ray through (px, py). If its focal
        length is not the image camera's, the distance changes in proportion.
        """
        from scipy.spatial.transform import Rotation  # slow to import

        center = np.add((self.px, self.py), 0.5 - FIRST_PIXEL)  # from the image's corner
        ray = np.append((center - camera.principal) / camera.focal, 1)
        ray /= np.linalg.norm(ray)
        turn = Rotation.from_quat([-ray[1], ray[0], 0, 1 + ray[2]])  # from +z to the ray
        rotation = turn * Rotation.from_matrix(self.rotation() @ TO_MESH_FRAME.T)
        zoom = math.sqrt(math.prod(camera.focal)) / (self.focal * self.viewport)
        # A car that is exactly side-on has many equal triples of angles, of which SciPy warns.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return [
                *rotation.as_euler("xyz").tolist(),
                *(METRES * self.distance * zoom * ray).tolist(),
            ]
