"""One optimiser step, launched op by op or replayed as one CUDA graph. Neither waits for a GPU."""

import math
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.runtime.console import log
from diffpillars.runtime.graphs import CaptureError, capture_graph
from diffpillars.runtime.seeding import derive_seed, seed_everything
from diffpillars.structures import Batch
from diffpillars.training.accumulation import split_batch
from diffpillars.training.convolutions import narrow_gradients_in_float32
from diffpillars.training.optimizer import REPORTED, Optimizer
from diffpillars.training.state import TrainState

PADDING_STEP = 8  # a graph's batches are padded to a multiple of this many objects an image
WORTHWHILE_REPLAYS = 10  # a graph that is replayed fewer times counts as little used


def train_step(state: TrainState, batch: Batch) -> dict[str, Tensor]:
    """Queues one step. Returns each loss term, their total and the gradient's norm, by name."""
    seed_generators(state)
    names, values = _queue(state, batch, state.rates())
    state.step += 1
    return dict(zip(names, values.unbind(), strict=True))


def seed_generators(state: TrainState) -> None:
    """Seeds the generators from the run's seed, the step and the process alone."""
    seed = derive_seed(state.config.seed, state.step, state.group.rank)
    seed_everything(seed)
    if state.device.type == "cuda":
        torch.cuda.default_generators[state.device.index].manual_seed(seed)


def _queue(
    state: TrainState, batch: Batch, rates: Sequence[float | Tensor]
) -> tuple[list[str], Tensor]:
    """Launches the device's work in a step. Returns the names and values of what it logs."""
    names: list[str] = []
    values: list[Tensor] = []
    *learning_rates, ema_rate = rates
    if not state.model.training:
        state.model.train()

    for (name, optimizer), rate in zip(state.optimizers.items(), learning_rates, strict=True):
        suffix = f"/{name}" if name else ""
        optimizer.clear_gradients()
        means = _gradients(state, optimizer, batch)
        reported = [key for key in means if str(key).startswith(REPORTED)]
        optimised = [key for key in means if key not in reported]
        logged = state.group.mean(torch.stack([means[key] for key in optimised + reported]))
        terms = logged[: len(optimised)]
        totals = torch.stack([terms.sum(), optimizer.clip_gradients()])
        state.has_failed.masked_fill_(~totals.isfinite().all(), 1)
        optimizer.step(state.step, rate, state.has_failed)
        names += [f"loss{suffix}/{key}" for key in optimised]
        names += [f"{key}{suffix}" for key in reported]
        names += [f"loss{suffix}/total", f"gradient_norm{suffix}"]
        values += [logged, totals]
    state.update_ema(ema_rate)
    return names, torch.cat(values)


def _gradients(state: TrainState, optimizer: Optimizer, batch: Batch) -> dict[str, Tensor]:
    """Computes an objective's gradients, part by part. Returns its losses' means over the parts."""
    device = state.device
    uses_bf16 = state.config.uses_bf16(device)
    uses_cpu_bf16 = uses_bf16 and device.type == "cpu"
    parts = split_batch(batch, state.batch_size, state.config.accumulate)
    means: dict[str, Tensor] = {}
    for count, (part, share) in enumerate(parts, start=1):
        with (
            optimizer.accumulating() if count < len(parts) else nullcontext(),
            narrow_gradients_in_float32() if uses_cpu_bf16 else nullcontext(),
        ):
            with torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16):
                losses = optimizer.losses(part, state.progress)
            if share < 1:
                losses = {name: share * value for name, value in losses.items()}
            terms = [x for name, x in losses.items() if not str(name).startswith(REPORTED)]
            optimizer.backward(torch.stack(terms).sum())
        for name, value in losses.items():
            means[name] = means[name] + value.detach() if name in means else value.detach()
    return means


def compile_networks(model: Model[Any]) -> None:
    """Has `torch.compile` fuse the biases, sums and casts that lie between our kernels.

    On a GPU it also replays each network's forward and backward as CUDA graphs.
    """
    mode = "reduce-overhead" if model.device.type == "cuda" else None
    for network in model.networks():
        network.compile(dynamic=False, mode=mode)


def graph_obstacle(state: TrainState) -> str | None:
    """The reason why a step cannot be captured as a CUDA graph, if there is one."""
    if state.device.type != "cuda":
        return f"it needs a GPU, and the run is on {state.device}"
    if state.group.world_size > 1:
        return "it cannot capture the exchange between processes"
    if any(optimizer.config.one_cycle for optimizer in state.optimizers.values()):
        return "--training.one-cycle changes Adam's beta at every step"
    if state.model.loss_phase(0.0) is None:
        return f"{type(state.model).__name__} has no `loss_phase`"
    return None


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
        self.state = state
        self.stream = torch.cuda.Stream(state.device)
        self.rates = [torch.zeros((), device=state.device) for _ in state.rates()]
        self.is_required = is_required
        self.has_given_up = False
        self.padding = 0  # the number of objects to which each image's are padded
        self.graph: torch.cuda.CUDAGraph | None = None
        self.kind: Hashable = None  # the latest batch's shapes, and the loss phase
        self.repeats = 0  # the steps of this kind so far
        self.patience = 1  # the steps of a kind that run op by op before its capture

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
        state = self.state
        if isinstance(batch, Batch):
            batch = self._padded(batch)
        given = [t for t in tree_leaves(batch) if t is not None]
        kind = tuple(t.shape for t in given), state.model.loss_phase(state.progress)
        for own, rate in zip(self.rates, state.rates(), strict=True):
            own.fill_(rate)

        if kind != self.kind:
            if self.graph and self.repeats < self.patience + WORTHWHILE_REPLAYS:
                self.patience *= 2
            self.kind = kind
            self.graph = None
            self.repeats = 0
        self.repeats += 1

        with torch.cuda.device(state.device):
            if self.repeats <= self.patience:
                self._warm_up(batch)
            else:
                graph = self.graph or self._capture(batch)
                torch._foreach_copy_(self.inputs, given)
                seed_generators(state)
                graph.replay()
        state.step += 1
        return dict(zip(self.names, self.values.clone().unbind(), strict=True))

    def _padded(self, batch: Batch) -> Batch:
        """The batch with room for the most objects so far, so that its shapes seldom change."""
        most = max(each.instances.count for each in (batch, batch.render_targets) if each)
        self.padding = max(self.padding, math.ceil(most / PADDING_STEP) * PADDING_STEP)
        return batch.padded(self.padding)

    def _warm_up(self, batch: Batch) -> None:
        """An eager step on the capture's stream, since libraries allocate memory per stream."""
        seed_generators(self.state)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.names, self.values = _queue(self.state, batch, self.rates)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        batch = tree_map_only(Tensor, torch.clone, batch)
        work = partial(_queue, self.state, batch, self.rates)
        graph, logged = capture_graph(work, self.stream)
        self.names, self.values = logged
        self.inputs = [t for t in tree_leaves(batch) if t is not None]
        self.graph = graph
        return graph
