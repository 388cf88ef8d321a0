"""Computes and clips a model's gradients, in the usual way or with fewer launches for a GPU."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from diffpillars.nn.layers import Conv, Pointwise

# Under autocast these read their parameters only in bfloat16. Their subclasses may not.
AUTOCAST_LAYERS = nn.Conv2d, nn.ConvTranspose2d, nn.Linear, Conv, Pointwise


def _clipping_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1)


class Gradients:
    """Gradients by `Tensor.backward`, as DistributedDataParallel needs them."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]

    def reset(self) -> None:
        """Drops the gradients, so that the next `compute` relies on nothing from the last one."""
        for parameter in self.parameters:
            parameter.grad = None

    def compute(self, losses: Callable[[], Tensor]) -> Tensor:
        """Sets each parameter's `grad` for the sum of `losses()`. Returns those losses."""
        self.reset()
        terms = losses()
        terms.sum().backward(inputs=self.parameters)
        return terms.detach()

    def clip(self, limit: float) -> Tensor:
        """Scales them so that their norm is at most `limit`. Returns the norm that they had."""
        gradients = [gradient for p in self.parameters if (gradient := p.grad) is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        torch._foreach_mul_(gradients, _clipping_factor(norm, limit))
        return norm


class FlatGradients(Gradients):
    """The same gradients in one buffer, which clipping treats as one tensor.

    Autocast launches two casts for each weight, one in each direction. Here the first step finds
    the layers that only run under autocast. Later steps give those layers bfloat16 copies of their
    weights, and cast all the weights in one call, and all their gradients in another.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._model = model
        sizes = [-(-p.numel() // 4) * 4 for p in self.parameters]  # for aligned addresses
        self._flat = self.parameters[0].new_zeros(sum(sizes))
        self._views = [
            part.as_strided(p.shape, torch.empty_like(p).stride())
            for p, part in zip(self.parameters, self._flat.split(sizes), strict=True)
        ]
        self._leaves: list[Any] = self.parameters  # what the model reads in each one's place
        self._places: dict[int, tuple[dict[str, Any], str]] | None = None  # of those with a copy
        self._dtypes: Sequence[torch.dtype | None] = []  # of the last step's gradients

    def reset(self) -> None:
        super().reset()
        self._dtypes = []

    def compute(self, losses: Callable[[], Tensor]) -> Tensor:
        leaves, using = self._leaves, self._finding if self._places is None else self._using_copies
        # On this thread, the backward finds the forward's data still in the core's cache.
        with using(), torch.autograd.set_multithreading_enabled(False):
            terms = losses()
            gradients = torch.autograd.grad(terms.sum(), leaves, allow_unused=True)
        if (dtypes := [g if g is None else g.dtype for g in gradients]) != self._dtypes:
            self._dtypes = dtypes
            self._arrange(gradients)
        for targets, indices in self._groups:
            torch._foreach_copy_(targets, [gradients[i] for i in indices])
        return terms.detach()

    def clip(self, limit: float) -> Tensor:
        norm = torch.linalg.vector_norm(self._flat)
        self._flat.mul_(_clipping_factor(norm, limit))
        return norm

    def _arrange(self, gradients: Sequence[Tensor | None]) -> None:
        """Groups the gradients by dtype and layout, since a mixed `_foreach_copy_` is slow."""
        self._flat.zero_()
        groups = defaultdict(list)
        for i, (view, gradient) in enumerate(zip(self._views, gradients, strict=True)):
            self.parameters[i].grad = None if gradient is None else view
            if gradient is not None:
                groups[gradient.dtype, gradient.stride() == view.stride()].append(i)
        self._groups = [([self._views[i] for i in indices], indices) for indices in groups.values()]

    @contextmanager
    def _finding(self) -> Iterator[None]:
        """Notes which layers run under autocast alone, and then makes their weights' copies."""
        is_autocast: dict[nn.Module, bool] = {}

        def note(layer: nn.Module, _: Any) -> None:
            is_autocast[layer] = is_autocast.get(layer, True) and torch.is_autocast_enabled("cuda")

        with ExitStack() as hooks:
            for layer in self._model.modules():
                if type(layer) in AUTOCAST_LAYERS:
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            yield
        owners = Counter(p for _, p in self._model.named_parameters(remove_duplicate=False))
        places: dict[Tensor, tuple[dict[str, Any], str]] = {
            parameter: (layer._parameters, name)
            for layer in filter(is_autocast.get, is_autocast)
            for name, parameter in layer.named_parameters(recurse=False)
            if owners[parameter] == 1
        }
        self._places = {i: places[p] for i, p in enumerate(self.parameters) if p in places}
        self._leaves = [
            nn.Parameter(p.detach().bfloat16()) if p in places else p for p in self.parameters
        ]

    @contextmanager
    def _using_copies(self) -> Iterator[None]:
        places = self._places or {}

        def put(tensors: list[Any]) -> None:
            for i, (table, name) in places.items():
                table[name] = tensors[i]

        if places:
            weights = [self.parameters[i] for i in places]
            with torch.no_grad():
                torch._foreach_copy_([self._leaves[i] for i in places], weights)
        put(self._leaves)
        try:
            yield
        finally:
            put(self.parameters)
