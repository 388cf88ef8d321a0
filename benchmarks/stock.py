"""The model and its training step as they would be in plain PyTorch."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F

import dp_kernels
from benchmarks import factored
from benchmarks.workloads import compiler_settings
from diffpillars.diffusion import denoiser
from diffpillars.nn import layers, unet
from diffpillars.runtime.seeding import derive_seed
from diffpillars.training import muon
from dp_kernels import reference
from tests.cuda.waits import forbidding_waits

# Those that the compiled step compiles, with the compiler's options.
NETWORKS = {"encoder": factored.COMPILER_OPTIONS, "detector.unet": {}, "renderer.unet": {}}


def window_attention(qkv, heads, window):
    """Partition, attend and merge, for windows that divide the map or cover it."""
    h, w = min(window, qkv.shape[2]), min(window, qkv.shape[3])
    sizes = {"heads": heads, "h": h, "w": w, "y": qkv.shape[2] // h, "x": qkv.shape[3] // w}
    parts = rearrange(qkv, "b (n heads d) (y h) (x w) -> (b y x) (h w) n heads d", n=3, **sizes)
    q, k, v = (t.transpose(1, 2) for t in parts.contiguous().unbind(2))
    out = F.scaled_dot_product_attention(q, k, v)
    merged = rearrange(out, "(b y x) heads (h w) d -> b (y h) (x w) (heads d)", **sizes)
    return merged.movedim(-1, 1)


@contextmanager
def stock_operators(planar=False, lift=reference.frustum_to_bev):
    """The rasteriser and NMS stay ours, since PyTorch has neither.

    With `planar`, the UNets' maps are not channels-last, which suits torch's group_norm on a GPU.
    """
    plain = {name: getattr(reference, name) for name in ("group_norm", "group_norm_silu")}
    plain["frustum_to_bev"] = lift
    plain["window_attention"] = _planar_attention if planar else window_attention
    with (
        mock.patch.multiple(dp_kernels, **plain),
        without_graphs(),
        mock.patch.object(layers, "DEFERRING_DEVICES", ()),
        mock.patch.object(unet, "cat_channels", _planar_cat) if planar else nullcontext(),
        mock.patch.object(layers, "LARGE", float("inf")) if planar else nullcontext(),
    ):
        yield


def operators_to_compile():
    """The compiler cannot fuse a 5D `grid_sample`, so here the lift is the factored formula."""
    return stock_operators(lift=factored.frustum_to_bev)


def compile_network(model, name):
    model.get_submodule(name).compile(dynamic=False, **compiler_settings(**NETWORKS[name]))


def without_graphs():
    return mock.patch.object(denoiser, "GRAPH_STEPS", float("inf"))


def _planar_attention(qkv, heads, window):
    return window_attention(qkv, heads, window).contiguous()


def _planar_cat(maps):
    return torch.cat(maps, dim=1).contiguous()


class LoopedMuon:
    """torch's Muon takes no convolution weights, so this has its loop over the matrices."""

    def __init__(self, parameters, weight_decay, dtype):
        self.momenta = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        self.weight_decay = weight_decay
        self.dtype = dtype

    @torch.no_grad()
    def step(self, rate, has_failed):
        for parameter, momentum in self.momenta.items():
            momentum.lerp_(parameter.grad, 1 - muon.MOMENTUM)
            ahead = parameter.grad.lerp_(momentum, muon.MOMENTUM)
            matrix = self._orthogonalized(ahead.movedim(1, -1).flatten(1))
            size = muon.ADAM_RMS * max(matrix.shape) ** 0.5
            target = parameter.movedim(1, -1)
            target.mul_(1 - rate * self.weight_decay)
            target.add_(matrix.reshape(target.shape), alpha=-rate * size)

    def _orthogonalized(self, matrix):
        a, b, c = muon.QUINTIC
        is_tall = len(matrix) > matrix.shape[1]
        x = (matrix / matrix.norm().clamp(min=1e-20)).to(self.dtype)
        x = x.T if is_tall else x
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.T if is_tall else x


def _averaged_tensors(model):
    return [*model.parameters(), *(b for b in model.buffers() if b.is_floating_point())]


class StockStep:
    """The recipe's step as plain PyTorch has it: `torch.optim`, `clip_grad_norm_` and an average.

    Each call takes a step on the same batch within the context `operators()`, and returns the loss.
    """

    Muon = LoopedMuon
    is_capturable = False

    def __init__(self, model, config, batch, operators, first_step):
        self.model = model
        self.config = config
        self.batch = batch
        self.operators = operators
        self.step = first_step
        self.parameters = list(model.parameters())
        self.current = _averaged_tensors(model)
        self.averages = _averaged_tensors(copy.deepcopy(model).requires_grad_(False))

        is_muon = config.optimizer == "muon"
        self.matrices = [p for p in self.parameters if is_muon and muon.is_suitable(p)]
        rest = [p for p in self.parameters if not (is_muon and muon.is_suitable(p))]
        groups = [
            {"params": [p for p in rest if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(
            groups, betas=config.betas, fused=True, capturable=self.is_capturable
        )
        self.muon = self.Muon(self.matrices, config.weight_decay, torch.bfloat16)

    def __call__(self):
        torch.manual_seed(derive_seed(self.config.seed, self.step, 0))
        loss = self._take_step(self.config.learning_rate_at(self.step))
        self.step += 1
        return loss

    def _take_step(self, rate):
        config = self.config
        with self.operators(), torch.autocast(self.model.device.type, torch.bfloat16):
            loss = sum(self.model.losses(self.batch, self.step / config.steps).values())
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, config.max_grad_norm)
        for group in self.adam.param_groups:
            group["lr"] = rate
        self.adam.step()
        self.muon.step(rate, has_failed=0)
        for parameter in self.parameters:
            parameter.grad = None
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.current, 1 - config.ema_decay)
        return loss.detach()


class SharedMemory:
    """Graphs that never run at the same time can share one pool, if they share a stream too."""

    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()


class GraphedStockStep(StockStep):
    """The whole step as one CUDA graph, which the third call captures.

    The losses' weights must no longer change. Unlike ours, it is spared copying in each batch.
    """

    Muon = muon.Muon  # which is plain PyTorch too, and shares products between matrices
    is_capturable = True

    def __init__(self, model, config, batch, operators, first_step, memory):
        super().__init__(model, config, batch, operators, first_step)
        self.memory = memory
        self.first_step = first_step
        self.rate = torch.zeros((), device=model.device)
        self.graph = None

    def _take_step(self, rate):
        self.rate.fill_(rate)
        if self.step == self.first_step:  # which compiles and tunes kernels, and so waits
            return self._warm_up()
        if self.step == self.first_step + 1:
            # A wait that broke off a capture would spoil the race for the other contenders.
            with forbidding_waits():
                return self._warm_up()
        if self.graph is None:
            self._capture()
        self.graph.replay()
        return self.loss.clone()

    def _warm_up(self):
        stream = self.memory.stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = super()._take_step(self.rate)
        torch.cuda.current_stream().wait_stream(stream)
        return loss

    def _capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.memory.pool, self.memory.stream, "thread_local"):
            self.loss = super()._take_step(self.rate)
        self.graph = graph
