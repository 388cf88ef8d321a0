"""The model as it would be on PyTorch's own operators."""

from contextlib import contextmanager
from unittest import mock

from einops import rearrange
from torch.nn import functional as F

import dp_kernels
from diffpillars.diffusion import denoiser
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
def stock_operators():
    """The rasteriser and NMS stay ours, since PyTorch has neither."""
    plain = {
        name: getattr(reference, name)
        for name in ("group_norm", "group_norm_silu", "frustum_to_bev")
    }
    with (
        mock.patch.multiple(dp_kernels, window_attention=window_attention, **plain),
        mock.patch.object(denoiser, "GRAPH_STEPS", float("inf")),
    ):
        yield
