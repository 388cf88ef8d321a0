"""The lift as a module, and the projection that it takes."""

import torch
from torch import Tensor, nn

from dp_kernels.checks import Arguments, widened
from dp_kernels.lift import frustum_to_bev
from dp_kernels.structures import DepthBins, VoxelGrid


class FrustumToBEV(nn.Module):
    """CaDDN's frustum, its sampling and its collapsing 1 × 1 convolution, in one op.

    The parameters have the names, shapes and initial values of
    ``nn.Conv2d(in_channels * Z, out_channels, 1, bias=bias)``, so either module can load the
    other's state dict.
    """

    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        grid: VoxelGrid,
        bins: DepthBins,
        *,
        bias: bool = False,
    ) -> None:
        super().__init__()
        check = Arguments("FrustumToBEV")
        check.count("in_channels", in_channels, least=1)
        check.count("out_channels", out_channels, least=1)
        check.instance("grid", grid, VoxelGrid)
        check.instance("bins", bins, DepthBins)
        self.in_channels, self.grid, self.bins = in_channels, grid, bins
        collapse = nn.Conv2d(in_channels * grid.shape[2], out_channels, 1, bias=bias)
        self.weight, self.bias = collapse.weight, collapse.bias

    def forward(self, features: Tensor, depth: Tensor, projection: Tensor) -> Tensor:
        """Returns ``[B, out_channels, Y, X]``. `frustum_to_voxel` describes the arguments."""
        if getattr(features, "shape", ())[1:2] != (self.in_channels,):
            Arguments("FrustumToBEV").tensor("features", features, f"B {self.in_channels} H W")
        weight = self.weight.flatten(1)
        bev = frustum_to_bev(features, depth, projection, self.grid, self.bins, weight)
        return bev if self.bias is None else bev + self.bias.to(bev.dtype)[:, None, None]

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {len(self.weight)}, {self.grid}, {self.bins}"


def feature_projection(
    intrinsics: Tensor,
    extrinsics: Tensor | None = None,
    stride: float | tuple[float, float] = 1,
    *,
    offset: float | tuple[float, float] = 0,
) -> Tensor:
    """Returns the lift's projection ``[..., 3, 4]``, from the grid's frame into a feature map.

    Args:
        intrinsics: ``[..., 3, 3]``, or ``[..., 3, 4]`` such as KITTI's P2. It maps a point with x
            right, y down and z forward into the image, whose pixel centres lie at integers.
        extrinsics: ``[..., 3, 4]`` or ``[..., 4, 4]``, from the grid's frame to the camera's. None
            if `intrinsics` already includes it.
        stride: image pixels per feature, as one number or (vertical, horizontal).
        offset: the image coordinate on which feature 0 is centred, in the same form. It is 0 after
            padded convolutions, as in a ResNet, and (stride − 1) / 2 after patches or resizing.
    """
    check = Arguments("feature_projection")
    columns = 4 if getattr(intrinsics, "shape", ())[-1:] == (4,) else 3
    check.tensor("intrinsics", intrinsics, f"... 3 {columns}")
    strides, offsets = _pair(check, "stride", stride), _pair(check, "offset", offset)
    if strides[0] <= 0 or strides[1] <= 0:
        raise ValueError(f"feature_projection: stride must be positive, got {stride}")

    # Neither autocast nor TF32 reduces the precision of float64.
    matrix, dtype = nn.functional.pad(intrinsics.double(), (0, 4 - columns)), intrinsics.dtype
    if extrinsics is not None:
        rows = 4 if getattr(extrinsics, "shape", ())[-2:] == (4, 4) else 3
        check.tensor("extrinsics", extrinsics, f"... {rows} 4")
        check.broadcast(intrinsics=intrinsics, extrinsics=extrinsics)
        moved = matrix[..., :3] @ extrinsics[..., :3, :].double()
        matrix = moved + nn.functional.pad(matrix[..., 3:], (3, 0))
        dtype = torch.promote_types(dtype, extrinsics.dtype)
    u, v, w = matrix.unbind(-2)
    scaled = [(u - offsets[1] * w) / strides[1], (v - offsets[0] * w) / strides[0], w]
    return torch.stack(scaled, dim=-2).to(widened(dtype))


def _pair(check: Arguments, name: str, value: float | tuple[float, float]) -> tuple[float, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise TypeError(f"{check.op}: {name} must be one or two numbers, got {value!r}")
    for number in pair:
        check.number(name, number)
    return pair
