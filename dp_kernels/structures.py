"""The small value types that the ops take and return."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

SPACINGS = ("lid", "uniform", "sid")


def _plain(value: Any) -> Any:
    """Returns a number of NumPy's or torch's as Python's own, and any other value as it is."""
    # The classes are a tuple, because torch.compile cannot trace their union.
    return value.tolist() if isinstance(value, (np.generic, np.ndarray, Tensor)) else value


@dataclass(frozen=True)
class VoxelGrid:
    """Metric bounds and cell counts, each as (x, y, z). Samples sit at cell centres."""

    lower: tuple[float, float, float]
    upper: tuple[float, float, float]
    shape: tuple[int, int, int]

    def __post_init__(self) -> None:
        if not len(self.lower) == len(self.upper) == len(self.shape) == 3:
            raise ValueError(f"VoxelGrid: lower, upper and shape must each be (x, y, z): {self}")
        for name in ("lower", "upper", "shape"):  # a grid is hashable, even if made from lists
            object.__setattr__(self, name, tuple(_plain(x) for x in getattr(self, name)))
        if not all(isinstance(n, int) and n > 0 for n in self.shape):
            raise ValueError(f"VoxelGrid: shape must hold positive integers, got {self.shape}")
        if not all(0 < step < math.inf for step in self.cell_size):
            raise ValueError(f"VoxelGrid: bounds must be finite, with lower below upper: {self}")

    @property
    def cell_size(self) -> tuple[float, ...]:
        return tuple((self.upper[i] - self.lower[i]) / self.shape[i] for i in range(3))

    def centers(
        self, dtype: torch.dtype = torch.float32, device: torch.device | None = None
    ) -> Tensor:
        """Returns the (x, y, z) of every cell's centre, as ``[Z, Y, X, 3]``."""
        x, y, z = (
            low + (torch.arange(count, dtype=dtype, device=device) + 0.5) * step
            for low, count, step in zip(self.lower, self.shape, self.cell_size, strict=True)
        )
        z, y, x = torch.meshgrid(z, y, x, indexing="ij")
        return torch.stack([x, y, z], dim=-1)


@dataclass(frozen=True)
class DepthBins:
    """`count` depth bins. Bin i lies at the depth w for which, with D = `count`:

    - ``"lid"``: w = near + (far − near)·i(i + 1)/(D(D + 1))
    - ``"uniform"``: w = near + (far − near)·i/D
    - ``"sid"``: the uniform formula, with ln(1 + ·) in place of w, near and far

    Without `align_corners`, the lift reads the depth of index i at i·D/(D − 1) − ½. CaDDN's
    published weights were trained so, by leaving `grid_sample` at its default.
    """

    near: float
    far: float
    count: int
    spacing: Literal["lid", "uniform", "sid"] = "lid"
    align_corners: bool = True

    def __post_init__(self) -> None:
        for name in ("near", "far", "count"):
            object.__setattr__(self, name, _plain(getattr(self, name)))
        if not 0 <= self.near < self.far < math.inf:
            raise ValueError(f"DepthBins: needs 0 <= near < far, got {self.near} and {self.far}")
        if not isinstance(self.count, int) or self.count < 1:
            raise ValueError(f"DepthBins: count must be a positive integer, got {self.count!r}")
        if self.spacing not in SPACINGS:
            raise ValueError(f"DepthBins: spacing must be in {SPACINGS}, got {self.spacing!r}")
        if self.count < 2 and not self.align_corners:
            raise ValueError("DepthBins: needs two bins or more without align_corners")


class Raster(NamedTuple):
    """What a camera sees at each pixel."""

    image: Tensor  # [B, C, H, W]
    depth: Tensor  # [B, H, W]: the depth of the nearest surface, and 0 where there is none
    mask: Tensor  # [B, H, W], int64: the index of the nearest object, or -1


class MeshRaster(NamedTuple):
    """The triangle that a camera sees at each pixel. All are ``[B, H, W]``."""

    silhouette: Tensor  # bool
    depth: Tensor  # float32: the triangle's depth, and 0 where there is none
    face: Tensor  # int64: its index, or -1


class RayHits(NamedTuple):
    """Where each ray ends in an occupancy grid."""

    distance: Tensor  # [B, ...]: at which it leaves that voxel, or -1 if it misses the grid
    voxel: Tensor  # [B, ..., 3], int64: the voxel's (x, y, z)


class Surfaces(NamedTuple):
    """One layer of a G-buffer. The three float fields are zero where a pixel's ray hits nothing."""

    point: Tensor  # [B, 3, H, W], in the world
    normal: Tensor  # [B, 3, H, W]
    irradiance: Tensor  # [B, L, H, W]: from each lamp, with shadows, as a mean over RGB
    mask: Tensor  # [B, H, W], int64: the index of the shape, -1 for the ground and -2 for nothing


class Materials(NamedTuple):
    """Each shape's BRDF: the sum of a Lambertian lobe and two GGX lobes. Colours are linear RGB."""

    diffuse: Tensor  # [B, N, 3]
    rough: Tensor  # [B, N, 3]: the colour of a broad lobe, which is lit by sampling the lamps
    sharp: Tensor  # [B, N, 3]: the colour of a mirror-like lobe, whose reflections are traced
    alpha: Tensor  # [B, N, 2]: the GGX roughness of those two lobes, which must be positive
    # [B, N]: the fraction of `diffuse` that turns white at grazing angles. None means 0.
    sheen: Tensor | None = None
    # [B, N]: anisotropy. It multiplies alpha around the vertical axis, and divides it along that.
    stretch: Tensor | None = None


class Shapes(NamedTuple):
    """Boxes and upright cylinders with rounded edges. A fully rounded cube is a sphere."""

    boxes: Tensor  # [B, N, 7]; a box of zero size is padding
    cylinder: Tensor  # [B, N], bool. A cylinder's diameter is dx, which dy should equal
    bevel: Tensor  # [B, N]: the radius of the edges


class Lamps(NamedTuple):
    """Square lamps that face the origin. Irradiance is power·cos θ_lamp·cos θ_surface/(π d²)."""

    position: Tensor  # [B, L, 3]
    side: Tensor  # [B, L]
    power: Tensor  # [B, L, 3]


class Ground(NamedTuple):
    """The diffuse plane z = 0. A backdrop bends it up in a quarter circle."""

    albedo: float
    backdrop_heading: float = 0.0  # radians from +x
    backdrop_start: float = 0.0  # distance from the origin
    backdrop_radius: float = 0.0  # 0 leaves the plane flat
