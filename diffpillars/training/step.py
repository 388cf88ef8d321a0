"""One optimiser step, launched op by op or replayed as one CUDA graph. Neither waits for a GPU."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from diffpillars.console import log
from diffpillars.devices import CaptureError, capture_graph
from diffpillars.errors import InputError
from diffpillars.seeding import derive_seed, seed_everything
from diffpillars.structures import Batch
from diffpillars.training.convolutions import narrow_gradients_in_float32
from diffpillars.training.state import TrainState

PADDING_STEP = 8  # a graph's batches are padded to a multiple of this many objects an image
WORTHWHILE_REPLAYS = 10


def train_step(state: TrainState, batch: Batch) -> dict[str, Tensor]:
    """Queues one step. Returns each loss term, their total and the gradient's norm, by name."""
    _seed(state)
    names, values = _queue(state, batch, state.rates())
    state.step += 1
    return dict(zip(names, values.unbind(), strict=True))


def _seed(state: TrainState) -> None:
    """A step's random numbers depend only on the run's seed, the step and the process."""
    seed_everything(seed := derive_seed(state.config.seed, state.step, state.group.rank))
    if state.device.type == "cuda":
        torch.cuda.default_generators[state.device.index].manual_seed(seed)


def _queue(
    state: TrainState, batch: Batch, rates: Sequence[float | Tensor]
) -> tuple[list[str], Tensor]:
    """Launches the device's work in a step. Returns the names and values of what it logs."""
    names, values, device = list[str](), list[Tensor](), state.device
    uses_bf16 = state.config.uses_bf16(device)
    if not state.model.training:
        state.model.train()

    for (name, optimizer), rate in zip(state.optimizers.items(), rates, strict=False):
        group = f"/{name}" if name else ""
        optimizer.clear_gradients()
        with narrow_gradients_in_float32() if uses_bf16 and device.type == "cpu" else nullcontext():
            with torch.autocast(device.type, torch.bfloat16, uses_bf16):
                losses = optimizer.losses(batch, state.progress)
            terms = torch.stack(list(losses.values()))
            optimizer.backward(terms.sum())
        names.extend(f"loss{group}/{term}" for term in (*losses, "total"))
        terms = state.group.mean(terms.detach())
        totals = torch.stack([terms.sum(), optimizer.clip_gradients()])
        state.has_failed.masked_fill_(~totals.isfinite().all(), 1)
        optimizer.step(state.step, rate, state.has_failed)
        names.append(f"gradient_norm{group}")
        values += [terms, totals]
    state.update_ema(rates[-1])
    return names, torch.cat(values)


def graph_obstacle(state: TrainState) -> str | None:
    """The reason why a step cannot be captured as a CUDA graph, if there is one."""
    model, configs = state.model, [each.config for each in state.optimizers.values()]
    reasons = {
        f"it needs a GPU, and the run is on {state.device}": state.device.type != "cuda",
        "it cannot capture the exchange between processes": state.group.world_size > 1,
        "--training.one-cycle changes Adam's beta at every step": any(x.one_cycle for x in configs),
        f"{type(model).__name__} has no `loss_phase`": model.loss_phase(0.0) is None,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class GraphedStep:
    """`train_step` as one CUDA graph: the losses, the backward, the optimisers and the EMA.

    A graph suits one set of shapes and one `Model.loss_phase`. The first step of such a kind runs
    op by op, which compiles and loads its kernels. The second is captured, and the rest replay it.
    A capture takes as long as several steps, so after a graph that was little used, the next waits
    twice as long for its kind to last.

    A failed capture raises `CaptureError` if the graph `is_required`. Otherwise it is reported, and
    that step and all later ones are `train_step`s.
    """

    def __init__(self, state: TrainState, is_required: bool = True) -> None:
        if reason := graph_obstacle(state):
            raise InputError(f"cannot use --cuda-graph True: {reason}")
        self.state, self.stream = state, torch.cuda.Stream(state.device)
        self.rates = [torch.zeros((), device=state.device) for _ in state.rates()]
        self.is_required = is_required
        self.has_given_up = False
        self.padding = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.kind: Hashable = None
        self.repeats, self.patience = 0, 1  # steps of this kind so far, and before a capture

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        if not self.has_given_up:
            try:
                return self._step(batch)
            except CaptureError as error:
                for optimizer in self.state.optimizers.values():
                    optimizer.clear_gradients()
                if self.is_required:
                    raise CaptureError(f"cannot use --cuda-graph True: {error}") from error
                self.has_given_up = True
                log(f"Training goes on without a CUDA graph, since {error}")
        return train_step(self.state, batch)

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        state, most = self.state, max(x.instances.count for x in (batch, batch.render_targets) if x)
        self.padding = max(self.padding, -(-most // PADDING_STEP) * PADDING_STEP)
        batch = batch.padded(self.padding)
        given = [t for t in tree_leaves(batch) if t is not None]
        kind = tuple(t.shape for t in given), state.model.loss_phase(state.progress)
        for own, rate in zip(self.rates, state.rates(), strict=True):
            own.fill_(rate)

        if kind != self.kind:
            if self.graph and self.repeats < self.patience + WORTHWHILE_REPLAYS:
                self.patience *= 2
            self.kind, self.graph, self.repeats = kind, None, 0
        self.repeats += 1

        with torch.cuda.device(state.device):
            if self.repeats <= self.patience:
                self._warm_up(batch)
            else:
                graph = self.graph or self._capture(batch)
                torch._foreach_copy_(self.inputs, given)
                _seed(state)
                graph.replay()
        state.step += 1
        return dict(zip(self.names, self.values.clone().unbind(), strict=True))

    def _warm_up(self, batch: Batch) -> None:
        """An eager step on the capture's stream, since libraries allocate memory per stream."""
        _seed(self.state)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.names, self.values = _queue(self.state, batch, self.rates)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        batch = tree_map_only(Tensor, torch.clone, batch)
        work = partial(_queue, self.state, batch, self.rates)
        graph, (self.names, self.values) = capture_graph(work, self.stream)
        self.inputs, self.graph = [t for t in tree_leaves(batch) if t is not None], graph
        return graph
