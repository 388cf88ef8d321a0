"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before each step.

torch's own takes no convolution weights, cannot skip a step without waiting for the device, and
multiplies each matrix on its own. Here all matrices of one shape share their products.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
QUINTIC = 3.4445, -4.7750, 2.0315  # five rounds take singular values to about 0.7 to 1.2
ADAM_RMS = 0.2  # the usual size of AdamW's update, so that both optimisers share a learning rate
MIN_SIDE = 16  # a matrix with fewer rows or columns is left to Adam


def is_suitable(parameter: Tensor) -> bool:
    """Whether Muon trains this parameter, as a matrix with a row for each output."""
    return parameter.dim() > 1 and min(len(parameter), parameter[0].numel()) >= MIN_SIDE


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximates U·Vᵀ of each matrix's SVD, for ``[N, rows, columns]``, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / norms.clamp_(min=1e-20)).to(dtype)
    a, b, c = QUINTIC
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class _Updates:
    """One buffer with room for each parameter's update, where matrices of one shape lie together.

    A matrix's columns are in the order of the parameter's memory, which changes no result.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        by_shape = defaultdict(list)
        for i, parameter in enumerate(parameters):
            by_shape[len(parameter), parameter[0].numel()].append(i)
        self.flat = parameters[0].new_empty(sum(parameter.numel() for parameter in parameters))
        lengths = [len(indices) * math.prod(shape) for shape, indices in by_shape.items()]
        parts = self.flat.split(lengths)
        self.stacks = [part.view(-1, *shape) for part, shape in zip(parts, by_shape, strict=True)]
        self.views = [*parameters]  # each is replaced by its update's part of the buffer
        for stack, indices in zip(self.stacks, by_shape.values(), strict=True):
            for matrix, i in zip(stack, indices, strict=True):
                inner = torch.empty_like(parameters[i][0]).stride()
                self.views[i] = matrix.as_strided(parameters[i].shape, (stack.shape[2], *inner))


class Muon:
    """Muon for matrices and convolutions' weights. `dtype` is that of its matrix products."""

    def __init__(
        self, parameters: Sequence[Tensor], weight_decay: float, dtype: torch.dtype
    ) -> None:
        self.parameters = parameters
        self.weight_decay = weight_decay
        self.dtype = dtype
        self.momenta = [torch.zeros_like(parameter) for parameter in parameters]
        self._stepped: list[int] = []  # the parameters that `_updates` has room for

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor, has_failed: Tensor) -> None:
        """Moves the parameters that have gradients. None changes if `has_failed` is set."""
        gradients = {i: p.grad for i, p in enumerate(self.parameters) if p.grad is not None}
        if not gradients:
            return
        parameters = [self.parameters[i] for i in gradients]
        momenta = [self.momenta[i] for i in gradients]
        if self._stepped != [*gradients]:
            self._stepped = [*gradients]
            self._updates = _Updates(parameters)
        updates = self._updates
        rate = learning_rate * (1 - has_failed)  # an `if` would wait for the device

        torch._foreach_copy_(updates.views, [*gradients.values()])
        updates.flat.nan_to_num_(0, 0, 0)
        torch._foreach_lerp_(momenta, updates.views, 1 - MOMENTUM)
        torch._foreach_lerp_(updates.views, momenta, MOMENTUM)  # Nesterov's look ahead
        for stack in updates.stacks:
            size = ADAM_RMS * math.sqrt(max(stack.shape[1:]))
            stack.copy_(orthogonalize(stack, self.dtype)).mul_(size)
        updates.flat.mul_(rate)
        torch._foreach_mul_(parameters, 1 - rate * self.weight_decay)
        torch._foreach_sub_(parameters, updates.views)
