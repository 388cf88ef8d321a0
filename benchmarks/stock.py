"""The model as it would be on PyTorch's own operators."""

from contextlib import contextmanager, nullcontext
from unittest import mock

from einops import rearrange
from torch import nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.diffusion import denoiser
from diffpillars.nn.layers import Pointwise
from diffpillars.nn.unet import UNet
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
        mock.patch.object(UNet, "forward", _planar_unet) if planar else nullcontext(),
        mock.patch.object(Pointwise, "forward", nn.Conv2d.forward) if planar else nullcontext(),
    ):
        yield


def without_graphs():
    return mock.patch.object(denoiser, "GRAPH_STEPS", float("inf"))


def _planar_attention(qkv, heads, window):
    return window_attention(qkv, heads, window).contiguous()


def _planar_unet(self, x, t, forward=UNet.forward):
    return forward(self, x.contiguous(), t)
