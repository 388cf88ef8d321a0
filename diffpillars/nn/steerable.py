"""Scale-equivariant steerable convolutions (Sosnovik et al., 2020), as DEVIANT uses them.

A map's scales lie along its batch axis, so pooling and BatchNorm need no change.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.polynomial.hermite_e import hermevander
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.runtime.constants import constant
from diffpillars.runtime.precision import no_autocast

SCALES = 0.83, 0.9, 1.0


def hermite_basis(size: int, scale: float) -> np.ndarray:
    """The basis ``[size + 2, size]`` of Heₙ(u/σ)·exp(−u²/2σ²)/σ at whole u.

    The 2D basis is the products of these functions.
    """
    u = np.arange(size + 2) - (size + 1) // 2
    basis = hermevander(u / scale, size - 1) * np.exp(-0.5 * (u[:, None] / scale) ** 2) / scale
    if size >= 7 and scale == SCALES[0]:
        basis[[0, -1]] = 0
    return basis


@cache
def _steering(size: int) -> tuple[tuple[tuple[float, ...], ...], ...]:
    """The matrices ``[scales, size + 2, size]`` from a filter's taps to its taps at each scale."""
    to_basis = np.linalg.inv(hermite_basis(size, SCALES[0])[1:-1])
    matrices = [hermite_basis(size, scale) @ to_basis for scale in SCALES]
    return tuple(tuple(map(tuple, matrix.tolist())) for matrix in matrices)


def steered(weight: Tensor) -> Tensor:
    """A filter's kernels ``[scales, C_out, C_in, size + 2, size + 2]``, each channels-last."""
    steering = constant(_steering(weight.shape[-1]), weight.device, weight.dtype)
    with no_autocast(weight.device):
        taps = torch.einsum("sum,svn->suvmn", steering, steering).flatten(3).flatten(1, 2)
        kernels = taps[:, None] @ weight.movedim(1, -1).flatten(1, 2)
    return kernels.unflatten(2, (steering.shape[1], -1)).movedim(-1, 2)


class SteerableConv(nn.Module):
    """A square convolution at every scale, on maps ``[scales·B, C, H, W]``.

    `weight` is the middle of the smallest scale's kernel, which decides the basis's coefficients.
    So plain weights load as they are, and fit float16, though the 7 × 7 basis is ill-conditioned.
    """

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.weight = plain.weight
        self.bias = plain.bias
        self.stride = plain.stride

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for maps, kernel in zip(x.chunk(len(SCALES)), steered(self.weight), strict=True):
            outputs.append(F.conv2d(maps, kernel, self.bias, self.stride, kernel.shape[-1] // 2))
        return torch.cat(outputs)


def _max_over_scales(x: Tensor) -> Tensor:
    return x.unflatten(0, (len(SCALES), -1)).amax(dim=0)


def _at_every_scale(x: Tensor) -> Tensor:
    return torch.cat([x.contiguous(memory_format=torch.channels_last)] * len(SCALES))


def _merge_scales(module: nn.Module, inputs: object, x: Tensor) -> Tensor:
    return _at_every_scale(_max_over_scales(x.movedim(1, -1)).movedim(-1, 1))


class ScaleEquivariant(nn.Module):
    """Makes a backbone's convolutions steerable. Its outputs must come from the modules `pools`.

    After each of those modules, every scale continues from the maximum over all scales.
    """

    def __init__(self, plain: nn.Module, pools: Sequence[str]) -> None:
        super().__init__()
        self.plain = plain
        for name, module in list(plain.named_modules()):
            if isinstance(module, nn.Conv2d) and module.kernel_size[0] > 1:
                plain.set_submodule(name, SteerableConv(module))
            elif name in pools:
                module.register_forward_hook(_merge_scales)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [each[: len(x)] for each in self.plain(_at_every_scale(x))]
