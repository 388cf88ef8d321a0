"""The lift without its frustum volume: each voxel is a weighted sum of four pixels' features.

Coordinates are float64, as on the CPU. The exporter rounds Python numbers to float32, so the grid
and the bins enter the graph as tensors.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels.checks import widened
from dp_kernels.onnx.loop import while_loop
from dp_kernels.structures import SPACINGS, UNALIGNED

OUTSIDE = -2  # a coordinate whose taps both miss the axis


def _taps(x: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the indices and the weights ``[2, ...]`` of a linear interpolation at `x`.

    A tap outside the axis has the index `size`, where the maps have a zero. A weight of zero would
    not do, since the value that it multiplies may be infinite.
    """
    low = x.floor()
    above, first = (x - low).to(dtype), low.long()
    wanted = torch.stack([first, first + 1])
    indices = wanted.masked_fill((wanted < 0) | (wanted >= size), size)
    return indices, torch.stack([1 - above, above])


def _bin_terms(near: float, far: float, count: int, spacing: int) -> list[float]:
    """Returns (a, b, c, d) such that depth w is read at bin c·f(a·w + b) + d.

    The function f is the square root for "lid", the logarithm for "sid", and otherwise nothing.
    """
    kind, a, b, c, d = SPACINGS[spacing % UNALIGNED], 1.0, -near, count / (far - near), 0.0
    if kind == "lid":
        a = count * (count + 1) / (far - near)
        b, c, d = 0.25 - near * a, 1, -0.5
    elif kind == "sid":
        a = b = 1 / (1 + near)
        c = count / math.log((1 + far) / (1 + near))
    gain, shift = (1, 0) if spacing < UNALIGNED else (count / (count - 1), 0.5)
    return [a, b, c * gain, d * gain - shift]


class _Frustum:
    """A lift's settings, and its `tensors`, which have an axis of cameras and channels last.

    The maps end with a row and a column of zeros, and the depths also with a bin of zeros.
    """

    def __init__(
        self,
        features: Tensor,
        depth: Tensor | None,
        projection: Tensor,
        metric: list[float],
        shape: list[int],
        spacing: int,
        mean: bool,
    ) -> None:
        exact, (x, y, z, dx, dy, dz, near, far) = widened(features.dtype), metric
        self.shape, self.spacing = shape, SPACINGS[spacing % UNALIGNED]
        self.mean = mean and features.dim() == 5
        if features.dim() == 4:
            features, projection = features[:, None], projection[:, None]
        to_metres = [[dx, 0, 0, x], [0, dy, 0, y], [0, 0, dz, z], [0, 0, 0, 1]]
        projection = projection.detach().double()
        projection = projection @ projection.new_tensor(to_metres)  # of a voxel's indices
        features = F.pad(features.detach().to(exact).movedim(2, -1), (0, 0, 0, 1, 0, 1))
        self.tensors = [features, projection]
        if depth is not None:
            self.bins = int(depth.shape[-3])
            terms = projection.new_tensor(_bin_terms(near, far, self.bins, spacing))
            depth = F.pad(depth.detach().to(exact).movedim(-3, -1), (0, 1, 0, 1, 0, 1))
            self.tensors += depth.flatten(), terms

    def _bin_at(self, w: Tensor, terms: Tensor) -> Tensor:
        a, b, c, d = terms.unbind()
        x = a * w + b
        x = c * (x.sqrt() if self.spacing == "lid" else x.log() if self.spacing == "sid" else x) + d
        return x.where((x > -1) & (x < self.bins), OUTSIDE)

    def sample(self, levels: Tensor, features: Tensor, projection: Tensor, *rest: Tensor) -> Tensor:
        """Returns the voxels ``[B, Z, Y, X, C]`` at the `levels` ``[Z]`` of the grid.

        The other arguments are `tensors`, or what stands for them within a loop.
        """
        (batch, cameras, padded_height, padded_width, _), dtype = features.shape, features.dtype
        height = padded_height - 1
        width = padded_width - 1
        x, y = (torch.arange(n, device=levels.device) for n in self.shape[:2])
        per_x, per_y, per_z, origin = projection[..., None, None, None].unbind(3)
        points = origin + per_z * levels[:, None, None] + per_y * y[:, None] + per_x * x
        uw, vw, w = points.unbind(2)
        u, v = uw / w, vw / w
        sees = (w > 0) & (w < math.inf) & (u > -1) & (u < width) & (v > -1) & (v < height)
        reads = sees
        if rest:
            depth, terms = rest
            bin_at = self._bin_at(w, terms)
            reads = sees & (bin_at > OUTSIDE)
        columns, across = _taps(u.where(reads, OUTSIDE), width, dtype)
        rows, down = _taps(v.where(reads, OUTSIDE), height, dtype)

        image = torch.arange(batch * cameras, device=u.device).view(batch, cameras, 1, 1, 1)
        pixels = (((image * padded_height + rows) * padded_width)[:, None] + columns).flatten(0, 1)
        scales = (down[:, None] * across).flatten(0, 1)  # [4, B, N, Z, Y, X], as `pixels` is
        if rest:
            bins, shares = _taps(bin_at, self.bins, dtype)
            entries = pixels * (self.bins + 1) + bins[:, None]
            depths = depth.gather(0, entries.flatten()).view(entries.shape)
            scales = scales * (depths * shares[:, None]).sum(0)
        if self.mean:
            scales = scales / sees.sum(1, keepdim=True).clamp(min=1)
        pixels, scales = (t.permute(1, 3, 4, 5, 2, 0).flatten(4) for t in (pixels, scales))
        return (scales[..., None, :] @ torch.embedding(features.flatten(0, 3), pixels)).squeeze(-2)


def frustum_to_voxel(features: Tensor, *rest: Any) -> Tensor:
    frustum = _Frustum(features, *rest)
    levels = torch.arange(frustum.shape[2], device=features.device)
    return frustum.sample(levels, *frustum.tensors).movedim(-1, 1).to(features.dtype)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    return (weight @ voxels.flatten(1, 2).flatten(2)).unflatten(2, voxels.shape[3:])


def frustum_to_bev(
    features: Tensor, depth: Tensor | None, projection: Tensor, weight: Tensor, *space: Any
) -> Tensor:
    """Adds up the levels in an ONNX Loop, so that only one level's voxels exist at a time."""
    frustum = _Frustum(features, depth, projection, *space)
    nx, ny, nz = frustum.shape
    weights = weight.detach().to(widened(weight.dtype)).unflatten(1, (-1, nz)).permute(2, 1, 0)

    def add_level(z: Tensor, bev: Tensor, weights: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return z + 1, bev + frustum.sample(z, *tensors)[:, 0] @ weights.index_select(0, z)[0]

    bev = weights.new_zeros(features.shape[0], ny, nx, weight.shape[0])
    start = bev.new_zeros(1, dtype=torch.int64), bev
    constants = weights, *frustum.tensors
    bev = while_loop(lambda z, bev: z[0] < nz, add_level, start, constants, nz)[1]
    return bev.movedim(-1, 1).to(features.dtype)
