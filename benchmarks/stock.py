"""The model and its training step as they would be in plain PyTorch."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.diffusion import denoiser
from diffpillars.nn import unet
from diffpillars.nn.layers import Pointwise
from diffpillars.seeding import derive_seed
from diffpillars.training import muon
from dp_kernels import reference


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
def stock_operators(planar=False):
    """The rasteriser and NMS stay ours, since PyTorch has neither.

    With `planar`, the UNets' maps are not channels-last, which suits torch's group_norm on a GPU.
    """
    names = "group_norm", "group_norm_silu", "frustum_to_bev"
    plain = {name: getattr(reference, name) for name in names}
    plain["window_attention"] = _planar_attention if planar else window_attention
    with (
        mock.patch.multiple(dp_kernels, **plain),
        without_graphs(),
        mock.patch.object(unet, "cat_channels", _planar_cat) if planar else nullcontext(),
        mock.patch.object(Pointwise, "forward", nn.Conv2d.forward) if planar else nullcontext(),
    ):
        yield


def without_graphs():
    return mock.patch.object(denoiser, "GRAPH_STEPS", float("inf"))


def _planar_attention(qkv, heads, window):
    return window_attention(qkv, heads, window).contiguous()


def _planar_cat(maps):
    return torch.cat(maps, dim=1).contiguous()


class StockTrainer:
    """The recipe's step as plain PyTorch has it: `torch.optim`, `clip_grad_norm_` and an average.

    torch's Muon takes no convolution weights, so this has its loop over the matrices.
    """

    def __init__(self, model, config):
        self.model, self.config, self.steps = model, config, 0
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.pairs = [
            list(m.parameters()) + [b for b in m.buffers() if b.is_floating_point()]
            for m in (self.ema, model)
        ]
        is_muon = config.optimizer == "muon"
        self.momenta = {
            p: torch.zeros_like(p) for p in model.parameters() if is_muon and muon.is_suitable(p)
        }
        rest = [p for p in model.parameters() if p not in self.momenta]
        groups = [
            {"params": [p for p in rest if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=config.betas, fused=True)

    def __call__(self, batch):
        config, rate = self.config, self.config.learning_rate_at(self.steps)
        torch.manual_seed(derive_seed(config.seed, self.steps, 0))
        with torch.autocast(self.model.device.type, torch.bfloat16):
            total = sum(self.model.losses(batch, self.steps / config.steps).values())
        total.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), config.max_grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for parameter, momentum in self.momenta.items():
                self._muon(parameter, momentum, rate)
            decay = min(config.ema_decay, self.steps / (self.steps + 10))
            torch._foreach_lerp_(*self.pairs, 1 - decay)
        self.steps += 1
        return total.detach()

    def _muon(self, parameter, momentum, rate):
        gradient, parameter.grad = parameter.grad, None
        ahead = gradient.lerp_(momentum.lerp_(gradient, 1 - muon.MOMENTUM), muon.MOMENTUM)
        matrix, (a, b, c) = ahead.movedim(1, -1).flatten(1), muon.QUINTIC
        x = (matrix / matrix.norm().clamp(min=1e-20)).bfloat16()
        x = x.T if (is_tall := len(x) > x.shape[1]) else x
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        target, size = parameter.movedim(1, -1), muon.ADAM_RMS * max(x.shape) ** 0.5
        update = (x.T if is_tall else x).reshape(target.shape)
        target.mul_(1 - rate * self.config.weight_decay).add_(update, alpha=-rate * size)
