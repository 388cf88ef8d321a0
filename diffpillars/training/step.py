"""One optimiser step, launched op by op or replayed as one CUDA graph. Neither waits for a GPU."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from diffpillars.data.samples import Batch
from diffpillars.errors import InputError
from diffpillars.training.state import Rates, TrainState

SLOT_STEP = 8  # a graph has room for a multiple of this many objects in each image


def train_step(state: TrainState, batch: Batch) -> dict[str, Tensor]:
    """Queues one optimiser step. Returns each loss term, their total and the gradient's norm."""
    _seed(state)
    names, values = _queue(state, batch, state.rates())
    state.step += 1
    return dict(zip(names, values.unbind(), strict=True))


def step_seed(seed: int, step: int, rank: int) -> int:
    """A step's random numbers depend on the run's seed, the step and the process alone."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])


def _seed(state: TrainState) -> None:
    seed = step_seed(state.config.seed, state.step, state.team.rank)
    torch.default_generator.manual_seed(seed)
    if state.device.type == "cuda":
        torch.cuda.default_generators[state.device.index].manual_seed(seed)


def _queue(state: TrainState, batch: Batch, rates: Rates) -> tuple[list[str], Tensor]:
    """The device's work in a step. Returns the names of what it reports, and their values."""
    config, device = state.config, state.device
    names: list[str] = []
    if not state.model.training:
        state.model.train()

    def losses() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, config.uses_bf16(device)):
            named = state.losses(batch, state.progress)
        names.extend(f"loss/{name}" for name in (*named, "total"))
        return torch.stack(list(named.values()))

    terms = state.team.mean(state.gradients.compute(losses))
    totals = torch.stack([terms.sum(), state.gradients.clip(config.max_grad_norm)])
    state.apply_gradients(totals.isfinite().all(), rates)
    return [*names, "gradient_norm"], torch.cat([terms, totals])


class GraphedStep:
    """`train_step` as one CUDA graph: the losses, the backward, the optimisers and the average.

    A graph suits one set of shapes and one `Model.loss_phase`. The first step of such a kind runs
    op by op, which compiles and loads its kernels. The second is captured, and the rest replay it.
    """

    def __init__(self, state: TrainState) -> None:
        model: Any = state.model
        reasons = {
            f"it needs a GPU, and the run is on {state.device}": state.device.type != "cuda",
            "it cannot capture the exchange between processes": state.team.size > 1,
            "--training.one-cycle changes Adam's beta at every step": state.config.one_cycle,
            f"{type(model).__name__} has no `loss_phase`": model.loss_phase(0.0) is None,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            raise InputError(f"cannot use --cuda-graph: {reason}")
        self.state, self.stream = state, torch.cuda.Stream(state.device)
        self.rates = Rates(*(torch.zeros((), device=state.device) for _ in Rates._fields))
        self.slots = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.kind: Hashable = None

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        state: Any = self.state
        self.slots = max(
            self.slots, -(-max(views.slots for views in batch) // SLOT_STEP) * SLOT_STEP
        )
        batch = Batch(*(views.padded(self.slots) for views in batch))
        given = [t for t in tree_leaves(batch) if t is not None]
        kind = tuple(t.shape for t in given), state.model.loss_phase(state.progress)
        for own, rate in zip(self.rates, state.rates(), strict=True):
            own.fill_(rate)  # type: ignore[union-attr]

        with torch.cuda.device(state.device):
            if kind != self.kind:
                self.kind, self.graph = kind, None
                self._warm_up(batch)
            else:
                graph = self.graph or self._capture(batch)
                torch._foreach_copy_(self.inputs, given)
                _seed(state)
                graph.replay()
        state.step += 1
        return dict(zip(self.names, self.values.clone().unbind(), strict=True))

    def _warm_up(self, batch: Batch) -> None:
        """On the capture's stream, since libraries keep memory for each stream that they meet."""
        _seed(self.state)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.names, self.values = _queue(self.state, batch, self.rates)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        graph, batch = torch.cuda.CUDAGraph(), tree_map_only(Tensor, torch.clone, batch)
        # The thread that pins the next batches may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.names, self.values = _queue(self.state, batch, self.rates)
        self.inputs, self.graph = [t for t in tree_leaves(batch) if t is not None], graph
        return graph
