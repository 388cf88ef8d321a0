"""The calls on which `tune` checks and times each entry's candidates.

They resemble the benchmarks' calls, with other sizes, so nothing is chosen on a reported figure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from dp_kernels._core.examples import look_at_cameras
from dp_kernels.ops import OPS
from dp_kernels.pool import frustum_cells
from dp_kernels.structures import DepthBins, VoxelGrid
from dp_kernels.tuning.candidates import Choice

Passes = Literal["forward", "backward", "both"]
CONSTANTS = "projection", "key_lengths", "cells"  # the arguments that get no gradient
REFERENCE_VALUES = 2**18  # the reference takes about this many of a result's values at a time

# The op that runs each kernel, by the start of the kernel's name. The first that fits counts.
OP_OF = {
    "plain_attention": "attention",
    "window_attention": "attention",
    "attention": "attention",
    "bev_pool": "bev_pool",
    "norm": "group_norm_silu",
    "conv": "deform_conv2d",
    "collapse": "bev_collapse",
    "to_voxel": "frustum_to_voxel",
    "": "frustum_to_bev",
}


@dataclass
class Workload:
    op: str
    passes: Passes  # which are timed
    batched: dict[str, Tensor]  # the arguments whose first axis is the batch
    shared: dict[str, Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_bfloat16(self) -> bool:
        return any(t.dtype == torch.bfloat16 for t in self.batched.values())

    def in_float16(self) -> "Workload":
        """Returns the same call with float16 in place of bfloat16."""

        def converted(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {k: t.half() if t.dtype == torch.bfloat16 else t for k, t in tensors.items()}

        return replace(self, batched=converted(self.batched), shared=converted(self.shared))

    def prepared(self) -> Callable[[], Sequence[Tensor]]:
        """Returns a call with the present choices. It gives the result, and then any gradients."""
        function = OPS[self.op].function
        if self.passes == "forward":
            return lambda: [function(**self.batched, **self.shared, **self.options)]
        arguments, leaves = _with_leaves(self.batched | self.shared)
        first = function(**arguments, **self.options)
        upstream = torch.empty_like(first).copy_(_upstream(first))

        def call() -> Sequence[Tensor]:
            out = function(**arguments, **self.options) if self.passes == "both" else first
            return out.detach(), *torch.autograd.grad(out, leaves, upstream, retain_graph=True)

        return call

    @cached_property
    def expected(self) -> list[Tensor]:
        """The results that the call should give, from the float64 reference.

        That takes a few samples at a time, since it needs far more memory than the op.
        """
        result = OPS[self.op].function(**self.batched, **self.shared, **self.options)
        step = max(REFERENCE_VALUES // result[0].numel(), 1)
        upstream = _upstream(result)
        parts = [
            self._reference(slice(first, first + step), upstream)
            for first in range(0, len(result), step)
        ]
        # The result and the batched arguments' gradients are joined. The shared ones' are summed.
        per_sample = 1 + len([name for name in self.batched if name not in CONSTANTS])
        return [
            torch.cat(each) if i < per_sample else torch.stack(each).sum(dim=0)
            for i, each in enumerate(zip(*parts, strict=True))
        ]

    def _reference(self, samples: slice, upstream: Tensor) -> list[Tensor]:
        given = {name: t[samples] for name, t in self.batched.items()} | self.shared
        exact = {name: t.double() if t.is_floating_point() else t for name, t in given.items()}
        arguments, leaves = _with_leaves(exact)
        results = [OPS[self.op].reference(**arguments, **self.options)]
        if self.passes != "forward":
            results += torch.autograd.grad(results[0], leaves, upstream[samples].double())
        return [t.detach().float() for t in results]


def _with_leaves(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    leaves = {k: t.detach().requires_grad_() for k, t in tensors.items() if k not in CONSTANTS}
    return tensors | leaves, list(leaves.values())


def _upstream(result: Tensor) -> Tensor:
    return _Random(result.device, result.dtype, seed=1).tensor(*result.shape)


class _Random:
    """Makes inputs without drawing from the user's random numbers."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def tensor(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype, generator=self.generator)

    def image(self, batch: int, channels: int, *size: int) -> Tensor:
        return self.tensor(batch, *size, channels).movedim(-1, 1)


def op_of(entry: str) -> str:
    return next(op for start, op in OP_OF.items() if entry.startswith(start))


def preconditions(entry: str, table: dict[str, Choice]) -> dict[str, Choice]:
    """The choices of kernels without which a call would never reach this entry."""
    if entry.startswith("plain_attention"):
        return {}
    ours: dict[str, Choice] = {name: "ours" for name in table if name.startswith("plain_attention")}
    if isinstance(table[entry], str):
        return ours
    return {name: "triton" for name in table if isinstance(table[name], str)} | ours


def workloads(entry: str, device: torch.device) -> list[Workload]:
    subject, bits, *width = entry.split()
    make = _Random(device, torch.bfloat16 if bits == "16-bit" else torch.float32)
    passes: Passes = "forward"
    if "bwd" in subject or subject.endswith("backward"):
        passes = "backward"
    elif subject in ("norm", "plain_attention_with_gradients"):
        passes = "both"
    if width:
        return _attention(subject, passes, make, int(width[0]))
    if subject == "norm":
        return _norm(make)
    if subject == "bev_pool":
        return _pool(make)
    if subject.startswith("conv"):
        return _convolution(passes, make)
    return _lift(op_of(entry), passes, make)


def _attention(subject: str, passes: Passes, make: _Random, width: int) -> list[Workload]:
    def sequences(batch: int, tokens: int, **more: Tensor) -> Workload:
        qkv = {name: make.tensor(batch, 4, tokens, width) for name in "qkv"}
        return Workload("attention", passes, qkv | more)

    def windows(window: int) -> Workload:
        qkv = make.image(8, 12 * width, 64, 96)
        return Workload(
            "window_attention", passes, {"qkv": qkv}, {}, {"heads": 4, "window": window}
        )

    if subject.startswith("plain_attention"):
        return [sequences(12, 2048), sequences(96, 384)]
    if subject.startswith("window_attention"):
        return [windows(16), windows(32)]
    if "one_pass" in subject:  # which is for short sequences
        return [sequences(384, 128), windows(8)]
    lengths = torch.tensor([900, 650, 300] * 4, device=make.device)
    if subject in ("attention", "attention_backward"):
        return [sequences(12, 2048), sequences(12, 900, key_lengths=lengths)]
    return [sequences(12, 900, key_lengths=lengths), windows(32)]


def _norm(make: _Random) -> list[Workload]:
    def workload(x: Tensor) -> Workload:
        batched = {"x": x, "scale": make.tensor(*x.shape[:2]), "shift": make.tensor(*x.shape[:2])}
        shared = {"weight": make.tensor(x.shape[1]), "bias": make.tensor(x.shape[1])}
        return Workload("group_norm_silu", "both", batched, shared, {"groups": 8})

    return [workload(make.image(12, 128, 96, 96)), workload(make.image(4, 32, 40, 48))]


def _convolution(passes: Passes, make: _Random) -> list[Workload]:
    def workload(channels: int, *size: int) -> Workload:
        batched = {
            "input": make.image(4, channels, *size),
            "offset": make.tensor(4, 18, *size),
            "mask": make.tensor(4, 9, *size).sigmoid(),
        }
        shared = {"weight": make.tensor(channels, channels, 3, 3) / channels**0.5}
        return Workload("deform_conv2d", passes, batched, shared, {"padding": 1})

    return [workload(256, 48, 80), workload(128, 72, 96)]


def _around(size: tuple[int, int]) -> Tensor:
    """A batch of four samples, each with four nearly level cameras that look in all directions."""
    eyes = (3, 1, 0.2), (-1, 3, 0.2), (-3, -1, 0.2), (1, -3, 0.2)
    return look_at_cameras(size, eyes).repeat(4, 1, 1, 1)


def _pool(make: _Random) -> list[Workload]:
    def workload(channels: int, size: tuple[int, int], depths: int, side: int) -> Workload:
        grid = VoxelGrid((-50, -50, -6), (50, 50, 6), (side, side, 1))
        distances = torch.linspace(1, 55, depths, device=make.device)
        cells = frustum_cells(_around(size).to(make.device), distances, size, grid)
        batched = {
            "features": make.tensor(4, 4, *size, channels).movedim(-1, 2),
            "depth": make.tensor(*cells.shape).softmax(dim=2),
            "cells": cells,
        }
        return Workload("bev_pool", "forward", batched, {}, {"grid": grid})

    return [workload(96, (24, 72), 80, 240), workload(64, (20, 56), 48, 112)]


def _lift(op: str, passes: Passes, make: _Random) -> list[Workload]:
    def workload(projection: Tensor, size: tuple[int, int], **space: Any) -> Workload:
        nx, ny, nz = space["grid"].shape
        lead = projection.shape[:-2]
        shared = {} if op == "frustum_to_voxel" else {"weight": make.tensor(64, 64 * nz)}
        if op == "bev_collapse":
            return Workload(op, passes, {"voxels": make.image(lead[0], 64, nz, ny, nx)}, shared)
        batched = {
            "features": make.tensor(*lead, *size, 64).movedim(-1, -3),
            "depth": make.tensor(*lead, *size, 48).softmax(dim=-1).movedim(-1, -3),
            "projection": projection.float().to(make.device),
        }
        return Workload(op, passes, batched, shared, space)

    # A table top from above, and a street from four cameras that are near some voxels.
    table = VoxelGrid((-4, -4, 0), (4, 4, 2), (96, 80, 6))
    street = VoxelGrid((-40, -40, -1), (40, 40, 3), (144, 160, 6))
    from_above = look_at_cameras((48, 80)).repeat(4, 1, 1)
    return [
        workload(from_above, (48, 80), grid=table, bins=DepthBins(3, 18, 48)),
        workload(_around((36, 96)), (36, 96), grid=street, bins=DepthBins(0, 50, 48)),
    ]
