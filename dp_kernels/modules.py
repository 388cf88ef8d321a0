"""The view transforms as modules, and the projection that they take."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from dp_kernels.checks import Arguments, widened
from dp_kernels.deformable import deformable_attention
from dp_kernels.lift import Reduce, check_reduce, frustum_to_bev
from dp_kernels.pool import bev_pool, frustum_cells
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
        bins: DepthBins | None,
        *,
        bias: bool = False,
        reduce: Reduce = "sum",
    ) -> None:
        super().__init__()
        check = Arguments("FrustumToBEV")
        check.count("in_channels", in_channels, least=1)
        check.count("out_channels", out_channels, least=1)
        check.instance("grid", grid, VoxelGrid)
        check_reduce(check, reduce)
        if bins is not None:
            check.instance("bins", bins, DepthBins)
        self.in_channels, self.grid, self.bins, self.reduce = in_channels, grid, bins, reduce
        collapse = nn.Conv2d(in_channels * grid.shape[2], out_channels, 1, bias=bias)
        self.weight, self.bias = collapse.weight, collapse.bias

    def forward(self, features: Tensor, depth: Tensor | None, projection: Tensor) -> Tensor:
        """Returns ``[B, out_channels, Y, X]``. `frustum_to_voxel` describes the arguments."""
        if getattr(features, "shape", ())[-3:-2] != (self.in_channels,):
            images = "B N" if getattr(features, "ndim", 4) > 4 else "B"
            Arguments("FrustumToBEV").tensor(
                "features", features, f"{images} {self.in_channels} H W"
            )
        weight = self.weight.flatten(1)
        bev = frustum_to_bev(
            features, depth, projection, self.grid, self.bins, weight, reduce=self.reduce
        )
        return bev if self.bias is None else bev + self.bias.to(bev.dtype)[:, None, None]

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {len(self.weight)}, {self.grid}, {self.bins}, {self.reduce}"


class BEVPool(nn.Module):
    """The view transform of Lift-Splat-Shoot and BEVDet: `frustum_cells`, and then `bev_pool`.

    It has no parameters, and adds nothing to a state dict. `depths` lists the depth of each bin.
    """

    def __init__(self, grid: VoxelGrid, depths: Tensor | Sequence[float]) -> None:
        super().__init__()
        check = Arguments("BEVPool")
        check.instance("grid", grid, VoxelGrid)
        if isinstance(depths, Tensor) and depths.is_meta:
            raise ValueError(
                "BEVPool: depths is on the meta device and has no values, which no state dict "
                'restores; pass a list, or make the tensor with device="cpu"'
            )
        exact = torch.as_tensor(depths, dtype=torch.float64, device="cpu").detach()
        check.tensor("depths", exact, "D")
        self.grid = grid
        self.depths = exact.clone()
        self._move_depths(torch.as_tensor(depths).device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The depths follow the module's device. As a buffer, `half()` would also round them."""
        self._move_depths(fn(self.depths).device)
        return self

    def _move_depths(self, device: torch.device) -> None:
        if device.type != "meta":  # where they would lose their values
            self.depths = self.depths.to(device)

    def forward(self, features: Tensor, depth: Tensor, projection: Tensor) -> Tensor:
        """Returns ``[B, C, Z, Y, X]``. The two functions describe the arguments."""
        check = Arguments("BEVPool")
        check.tensor("features", features, "B N C H W")
        check.tensor("depth", depth, f"B N {len(self.depths)} H W")
        check.tensor("projection", projection, "B N 3 4")
        size, depths = (features.shape[3], features.shape[4]), self.depths.to(projection.device)
        cells = frustum_cells(projection, depths, size, self.grid)
        return bev_pool(features, depth, cells, self.grid)

    def extra_repr(self) -> str:
        return f"{self.grid}, {len(self.depths)} depths"


class DeformableAttention(nn.Module):
    """The attention layer of Deformable DETR (Zhu et al., ICLR 2021), on `deformable_attention`.

    Its parameters have the names and shapes of that paper's `MSDeformAttn` and of mmcv's
    `MultiScaleDeformableAttention`, so it loads their state dicts. It adds no residual or dropout.
    """

    def __init__(self, channels: int, heads: int = 8, levels: int = 4, points: int = 4) -> None:
        super().__init__()
        check, self.samples = Arguments("DeformableAttention"), (heads, levels, points)
        for name, size in zip(
            ("channels", "heads", "levels", "points"), (channels, *self.samples), strict=True
        ):
            check.count(name, size, least=1)
        if channels % heads:
            raise ValueError(f"{check.op}: heads must divide the {channels} channels, got {heads}")
        self.sampling_offsets = nn.Linear(channels, 2 * math.prod(self.samples))
        self.attention_weights = nn.Linear(channels, math.prod(self.samples))
        self.value_proj, self.output_proj = (nn.Linear(channels, channels) for _ in range(2))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts with even weights on points 1, 2, ... pixels away in its direction."""
        heads, levels, points = self.samples
        for parameter in self.parameters():
            parameter.zero_()
        for layer in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(layer.weight)
        angles = torch.arange(heads) * (2 * math.pi / heads)
        steps = nn.functional.normalize(torch.stack([angles.cos(), angles.sin()], 1), p=math.inf)
        offsets = steps[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.bias.copy_(offsets.expand(-1, levels, -1, -1).flatten())

    def forward(
        self,
        query: Tensor,
        reference: Tensor,
        value: Tensor,
        shapes: Tensor | Sequence[Sequence[int]],
        padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Returns ``[B, Q, channels]``.

        Args:
            query: ``[B, Q, channels]``.
            reference: ``[B, Q, L, 2]``, the (x, y) on each level around which a query samples, from
                0 to 1. Or ``[B, Q, L, 4]``, boxes (x, y, width, height) that also scale the
                offsets. B or L may be 1, for a reference that all samples or levels share.
            value: ``[B, S, channels]``, the levels' maps flattened and joined.
            shapes: each level's (H, W).
            padding_mask: bool ``[B, S]``, true at the pixels that are to count as zeros.
        """
        (heads, levels, points), check = self.samples, Arguments("DeformableAttention")
        is_box = getattr(reference, "shape", ())[-1:] == (4,)
        check.tensor("query", query, f"B Q {self.value_proj.in_features}")
        given = getattr(reference, "shape", ())
        batch_axis = 1 if given[:1] == (1,) else "B"
        level_axis = 1 if given[2:3] == (1,) else levels
        check.tensor("reference", reference, f"{batch_axis} Q {level_axis} {4 if is_box else 2}")
        check.tensor("value", value, f"B S {self.value_proj.in_features}")
        if len(shapes) != levels:
            raise ValueError(f"{check.op}: shapes must list {levels} levels, got {len(shapes)}")
        value = self.value_proj(value)
        if padding_mask is not None:
            check.tensor("padding_mask", padding_mask, "B S", (torch.bool,))
            value = value.masked_fill(padding_mask[..., None], 0)

        exact = widened(value.dtype)  # half precision cannot tell a large map's pixels apart
        offsets = self.sampling_offsets(query).unflatten(-1, (*self.samples, 2)).to(exact)
        around = reference[:, :, None, :, None].to(exact)
        if is_box:
            offsets = offsets * around[..., 2:] / (2 * points)
        else:
            offsets = offsets / _level_sizes(shapes, offsets).flip(-1)[:, None]
        weights = self.attention_weights(query).unflatten(-1, (heads, -1)).softmax(-1, dtype=exact)
        samples = around[..., :2] + offsets, weights.unflatten(-1, (levels, points))
        result = deformable_attention(value.unflatten(-1, (heads, -1)), shapes, *samples)
        return self.output_proj(result)


def _level_sizes(shapes: Tensor | Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """A list is filled in on the device, since a CUDA graph cannot capture a copy from the host."""
    if isinstance(shapes, Tensor):
        return shapes.to(like.device, non_blocking=True)
    return torch.stack([like.new_full((), n) for shape in shapes for n in shape]).view(-1, 2)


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
