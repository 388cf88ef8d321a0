"""A camera that is given as OpenCV's K, R and t, and its checks."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from diffpillars.errors import InputError
from diffpillars.images import Size

MIN_TURN = math.radians(15)  # a rotation by less than this stands for no pose at all
DISTORTION = "k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"


class Intrinsics(NamedTuple):
    """A calibration, as OpenCV has it."""

    matrix: tuple[float, ...]  # K, row by row
    size: Size | None = None
    distortion: tuple[float, ...] = ()  # in the order of `DISTORTION`

    def distortion_note(self, size: Size) -> str | None:
        """A warning if the lens moves a corner of the picture by a pixel or more."""
        fx, _, cx, _, fy, cy, *_ = self.matrix
        k1, k2, p1, p2, k3, k4, k5, k6 = (*self.distortion, *[0.0] * 8)[:8]
        x, y = np.meshgrid(
            np.subtract([0, size.width], cx) / fx, np.subtract([0, size.height], cy) / fy
        )
        r2 = x**2 + y**2
        gain = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2) - 1
        dx = x * gain + 2 * p1 * x * y + p2 * (r2 + 2 * x**2)
        dy = y * gain + 2 * p2 * x * y + p1 * (r2 + 2 * y**2)
        shift = np.hypot(fx * dx, fy * dy).max()
        if shift < 1:
            return None
        return (
            f"The lens's distortion moves a corner by {shift:.0f} pixels, and is not corrected. "
            "For exact boxes, undistort the pictures, and give the camera that they then have."
        )


def as_arrays(
    K: ArrayLike, R: ArrayLike, t: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """The intrinsics ``[3, 3]``, the rotation ``[3, 3]`` and the translation ``[3]``."""
    intrinsics = np.asarray(K, float).squeeze()
    rotation = np.asarray(R, float).squeeze()
    translation = np.asarray(t, float).squeeze()
    if rotation.shape == (3,):
        from scipy.spatial.transform import Rotation  # slow to import

        rotation = Rotation.from_rotvec(rotation).as_matrix()
    shapes = intrinsics.shape, rotation.shape, translation.shape
    if shapes != ((3, 3), (3, 3), (3,)):
        raise InputError(
            "from_opencv takes a 3 x 3 K, a 3 x 3 R or a rotation vector, and 3 numbers for t, "
            f"got the shapes {', '.join(str(list(shape)) for shape in shapes)}"
        )
    return intrinsics, rotation, translation


def check_intrinsics(matrix: NDArray[np.float64], height: float) -> None:
    """Raises unless this is a pinhole's 3 × 3 matrix, with a skew of under one pixel."""
    (fx, skew, _), (shear, fy, cy), last_row = matrix.tolist()
    if not (fx > 0 and fy > 0 and np.allclose([shear / fy, *last_row], [0, 0, 0, 1], atol=1e-6)):
        raise InputError(
            "the intrinsics must be a rectified camera's, [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] "
            f"with positive fx and fy, got {matrix.tolist()}"
        )
    shift = abs(skew) * max(cy, height - cy) / fy
    if not shift < 1:
        raise InputError(
            f"a skew of {skew:g} moves pixels by up to {shift:.1f}, and only a skew of under one "
            "pixel can be ignored: warp the images to a camera without skew"
        )


def warn_if_tipped(rotation: NDArray[np.float64]) -> None:
    """Warns the caller of `Camera.from_opencv` if the world's z does not seem to be up."""
    _, down, forward = rotation[:, 2]  # the height of each of the camera's axes
    if down > -math.sin(MIN_TURN) and forward > -math.sin(math.pi / 4):
        warnings.warn(
            "with this R, the top of the picture does not point to the world's +z, which is "
            "taken to be up. Unless the camera is on its side, is upside down or looks at the "
            "sky, turn the world so that z is up, or every box will be tipped over",
            stacklevel=3,
        )
