"""Looks for damage in a checkpoint that has no digest, as those of earlier releases have none.

Each check tests something that holds for every checkpoint of a run. Above all they find the zeros
that an unfinished copy leaves.
"""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.models.weights import is_packaged
from diffpillars.training.state import TrainState

MIN_ZEROS = 16  # in one tensor. Rounding makes a trained value zero about once in ten million
NEGLIGIBLE = 1e-6  # a smaller value may have a square or an average that rounds to zero


def signs_of_damage(
    state: TrainState, tensors: Mapping[str, Tensor], step: int, weights: Path | None
) -> Iterator[str]:
    """Yields what a run cannot have saved. `weights` is the file that it saved with the tensors."""
    yield from _in_optimizers(state, tensors, step)
    yield from _in_parameters(state, tensors)
    if weights is not None:
        yield from _against_weights(state, tensors, weights)


def _in_optimizers(state: TrainState, tensors: Mapping[str, Tensor], step: int) -> Iterator[str]:
    moments = {name: t for name, t in tensors.items() if name.startswith("optimizer.")}
    configs = [optimizer.config for optimizer in state.optimizers.values()]
    has_state = any(config.optimizer != "sgd" or config.betas[0] > 0 for config in configs)
    if step > 0 and has_state and not any(tensor.any() for tensor in moments.values()):
        yield "its optimiser's state is all zeros"
    squares_outlast_means = all(config.betas[0] <= config.betas[1] for config in configs)
    for name, tensor in moments.items():
        if not tensor.isfinite().all():
            yield f"its tensor {name} is not finite"
        if name.endswith(".exp_avg"):
            parameter = name.removesuffix(".exp_avg")
            has_moved = tensor.abs() > NEGLIGIBLE
            count = float(moments[f"{parameter}.step"])
            if not 0 <= count <= step or (count == 0 and has_moved.any()):
                yield f"its tensor {parameter}.step is {count:g} at step {step}"
            squares = moments[f"{name}_sq"]
            if (squares < 0).any() or (squares_outlast_means and (squares[has_moved] == 0).any()):
                yield f"its tensor {name}_sq is not positive"


def _in_parameters(state: TrainState, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """A parameter and its average are zero in the same places, unless a user's model prunes it."""
    may_prune = not is_packaged(type(state.model))
    for name, _ in state.model.named_parameters():
        for part, other in (("ema", "model"), ("model", "ema")):
            tensor = tensors[f"{part}.{name}"]
            if not tensor.isfinite().all():
                yield f"its tensor {part}.{name} is not finite"
            is_lost = (tensor == 0) & (tensors[f"{other}.{name}"].abs() > NEGLIGIBLE)
            if is_lost.sum() >= MIN_ZEROS and not (part == "model" and may_prune):
                yield f"a part of its tensor {part}.{name} is zeros"


def _against_weights(state: TrainState, tensors: Mapping[str, Tensor], path: Path) -> Iterator[str]:
    """A weights file holds the average. That of another step would differ in most tensors."""
    try:
        saved = copy.deepcopy(state.ema).load(path).cpu().state_dict()
    except InputError:  # resuming writes it again
        return
    differing = []
    for name, tensor in saved.items():
        average = tensors[f"ema.{name}"]
        if not ((tensor == average) | (tensor == average.half())).all():
            differing.append(name)
    trained = [p for p in state.model.parameters() if p.requires_grad]
    if 0 < len(differing) < len(trained) / 2:
        yield f"its tensor ema.{differing[0]} is not the one in {path}"
