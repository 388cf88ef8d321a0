"""A lift's `VoxelGrid` and `DepthBins` as plain numbers, since a torch op can take neither."""

from typing import NamedTuple

from dp_kernels.structures import SPACINGS, DepthBins

UNALIGNED = 4  # `kUnaligned` in csrc/lift/spacing.h
# The number by which the kernels know each (spacing, align_corners).
_CODES = {(name, True): index for index, name in enumerate(SPACINGS)}
_CODES |= {(name, False): UNALIGNED + index for index, name in enumerate(SPACINGS)}
_MEANINGS = {code: meaning for meaning, code in _CODES.items()}


def spacing_code(bins: DepthBins) -> int:
    """Returns the kernels' argument `spacing` for these bins."""
    return _CODES[bins.spacing, bool(bins.align_corners)]


class Geometry(NamedTuple):
    """The last four arguments of the lift's kernels."""

    metric: list[float]  # the first voxel's centre, a voxel's size, and the near and far depths
    shape: list[int]  # the grid's (X, Y, Z)
    spacing_code: int
    mean: bool  # whether a voxel is divided by the number of cameras that see it

    @property
    def spacing(self) -> str:
        return _MEANINGS[self.spacing_code][0]

    @property
    def align_corners(self) -> bool:
        return _MEANINGS[self.spacing_code][1]
