"""For each entry of the tile tables, the sizes to try and the calls to try them on.

The calls resemble the benchmarks', with other sizes, so no tile is chosen on a reported figure.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import dp_kernels
from dp_kernels.examples import look_at_cameras

Workload = Callable[[], Sequence[Tensor]]

CELL_TILES = (4, 4), (8, 4), (8, 8), (16, 8)
# The limits on registers to try, by how many of a tile's values each thread holds.
REGISTERS = {16: (96, 128, 255), 32: (128, 168, 255), 64: (255,)}


def candidates(entry: str) -> list[list[int]]:
    """In the order of the fields of the `Config` that reads the entry."""
    kernel = entry.split()[0]
    if kernel == "norm":  # values in a tile, warps, stages, programs
        shapes = product((4, 8), (8, 16), (1, 3), (512, 1024, 2048))
        return [[warps * 32 * each, warps, *rest] for warps, each, *rest in shapes]
    if kernel.startswith("attention"):  # rows, step, warps, stages, three TF32 products
        if "32-bit" in entry:
            plain = product((16, 32, 64), (16, 32), (4, 8), [2], [0])
            on_tensor_cores = product([(64, 4), (128, 8)], (16, 32, 64))
            return [*map(list, plain), *([m, n, warps, 2, 1] for (m, warps), n in on_tensor_cores)]
        blocks = (64, 4), (128, 4), (128, 8), *[(256, 8), (256, 16)] * ("one_pass" in entry)
        steps = (16, 32, 64) if "one_pass" in entry else (32, 64, 128)
        return [[m, n, warps, k, 0] for (m, warps), n, k in product(blocks, steps, (2, 3))]
    # The lift's: cells across and down, channels, warps, stages, registers.
    if kernel.startswith("collapse"):
        return [[n, 1, *rest, 255] for n, *rest in product((32, 64, 128), (32, 64), (4, 8), (1, 3))]
    if kernel == "voxel_keys":
        return [[32, down, 16, warps, 1, 255] for down in (4, 8) for warps in (4, 8)]
    tiles = [(16, 1), (8, 2), (8, 4)] if kernel == "gather_bwd" else CELL_TILES
    widths = (32, 64) if "16-bit" in entry else (16, 32)
    return [
        [across, down, channels, warps, 1, registers]
        for (across, down), channels, warps in product(tiles, widths, (1, 2, 4, 8))
        if (2 if kernel == "gather_bwd" else 8) <= across * down // warps <= 32
        for registers in REGISTERS[max(across * down * channels // (32 * warps), 16)]
    ]


def _table_top(size: tuple[int, int], shape: tuple[int, int, int], bins: int) -> dict[str, Any]:
    return {
        "grid": dp_kernels.VoxelGrid((-4, -4, 0), (4, 4, 2), shape),
        "projection": look_at_cameras(size).float().cuda(),
        "bins": dp_kernels.DepthBins(5, 18, bins),
    }


def _street(size: tuple[int, int], shape: tuple[int, int, int], bins: int) -> dict[str, Any]:
    """Two cameras that look along x, with the nearest voxels many pixels apart."""
    focal = 0.65 * size[1]
    rows = [size[1] / 2, -focal, 0, 0], [size[0] / 2, 0, -focal, 0], [1, 0, 0, 0]
    return {
        "grid": dp_kernels.VoxelGrid((1, -28, -2.5), (45, 28, 1.5), shape),
        "projection": torch.tensor([rows] * 2, device="cuda"),
        "bins": dp_kernels.DepthBins(1, 45, bins),
    }


def workloads(entry: str) -> list[Workload]:
    kernel, bits, *width = entry.split()
    dtype = torch.bfloat16 if bits == "16-bit" else torch.float32
    generator = torch.Generator("cuda").manual_seed(0)

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype, generator=generator)

    def image(batch: int, channels: int, *size: int) -> Tensor:
        return new(batch, *size, channels).movedim(-1, 1)

    def workload(op: Callable[..., Tensor], *inputs: Tensor) -> Workload:
        """The forward or the backward, whichever the kernel belongs to. The norm has both."""
        if kernel.endswith("fwd"):
            return lambda: [op(*inputs)]
        leaves = [t.requires_grad_() for t in inputs]
        out = op(*leaves)
        upstream = torch.empty_like(out).copy_(new(*out.shape))

        def backward() -> Sequence[Tensor]:
            was_on = torch.are_deterministic_algorithms_enabled()
            torch._C._set_deterministic_algorithms(kernel in ("voxel_keys", "gather_bwd"))
            try:
                result = op(*leaves) if kernel == "norm" else out
                return torch.autograd.grad(result, leaves, upstream, retain_graph=True)
            finally:
                torch._C._set_deterministic_algorithms(was_on)

        return backward

    if kernel == "norm":

        def norm(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
            return dp_kernels.group_norm_silu(x, 8, weight, bias, scale=scale, shift=shift)

        maps = image(12, 128, 96, 96), new(12, 128, 96, 96), image(4, 32, 40, 48)
        return [workload(norm, x, *new(2, x.shape[1]), *new(2, *x.shape[:2])) for x in maps]

    if width:
        d, lengths = int(width[0]), torch.tensor([900, 650, 300], device="cuda")
        if "one_pass" in kernel:  # for short sequences. Too few rows leave them to two passes
            windows = partial(dp_kernels.window_attention, heads=4, window=16)
            plain = [workload(dp_kernels.attention, *new(3, 768, 4, n, d)) for n in (64, 256)]
            return [*plain, workload(windows, image(8, 12 * d, 96, 96))]
        return [
            workload(dp_kernels.attention, *new(3, 12, 4, 2048, d)),
            workload(partial(dp_kernels.attention, key_lengths=lengths), *new(3, 3, 8, 900, d)),
            workload(
                partial(dp_kernels.window_attention, heads=4, window=32), image(8, 12 * d, 96, 96)
            ),
        ]

    calls = []
    for scene, size, shape, channels, outputs in (
        (_table_top, (48, 80), (96, 80, 6), 64, 64),
        (_street, (86, 275), (232, 296, 21), 64, 64),
        (_table_top, (49, 81), (97, 81, 7), 59, 69),
    ):
        space = scene(size, shape, 48 + channels % 2)
        features = image(2, channels, *size)
        depth = image(2, 48 + channels % 2, *size).softmax(dim=1)
        depth = depth.contiguous(memory_format=torch.channels_last)
        weight = new(outputs, channels * shape[2])

        def to_bev(features: Tensor, depth: Tensor, weight: Tensor, space: Any = space) -> Tensor:
            return dp_kernels.frustum_to_bev(features, depth, weight=weight, **space)

        if kernel.startswith("collapse"):
            calls.append(
                workload(dp_kernels.bev_collapse, image(2, channels, *shape[::-1]), weight)
            )
        if kernel in ("to_voxel_fwd", "scatter_bwd", "window_bwd") and channels == 64:
            calls.append(workload(partial(dp_kernels.frustum_to_voxel, **space), features, depth))
        if not kernel.startswith(("collapse", "to_voxel")):
            calls.append(workload(to_bev, features, depth, weight))
    return calls
