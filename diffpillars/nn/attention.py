"""Self-attention over a feature map: global when it is small, and in windows when it is large."""

import torch
from einops import rearrange
from torch import Tensor, nn

import dp_kernels


def attend_in_windows(qkv: Tensor, heads: int, window: tuple[int, int]) -> Tensor:
    """``[B, 3·heads·d, H, W]`` to ``[B, heads·d, H, W]``. Windows at the border are smaller."""
    for axis, side in zip((2, 3), window, strict=True):
        whole, rest = divmod(qkv.shape[axis], side)
        if whole and rest:
            parts = qkv.split([whole * side, rest], dim=axis)
            return torch.cat([attend_in_windows(part, heads, window) for part in parts], dim=axis)

    h, w = min(window[0], qkv.shape[2]), min(window[1], qkv.shape[3])
    sizes = {"heads": heads, "h": h, "w": w, "y": qkv.shape[2] // h, "x": qkv.shape[3] // w}
    q, k, v = rearrange(qkv, "b (n heads d) (y h) (x w) -> n (b y x) (h w) heads d", n=3, **sizes)
    out = dp_kernels.attention(*(rearrange(t, "b n heads d -> b heads n d") for t in (q, k, v)))
    merged = rearrange(out, "(b y x) heads (h w) d -> b (y h) (x w) (heads d)", **sizes)
    return rearrange(merged, "b h w c -> b c h w")


class SelfAttention(nn.Module):
    def __init__(
        self, width: int, groups: int, heads: int, head_width: int, max_tokens: int, window: int
    ) -> None:
        super().__init__()
        self.heads, self.max_tokens, self.window = heads, max_tokens, window
        self.norm = nn.GroupNorm(groups, width)
        self.qkv = nn.Conv2d(width, 3 * heads * head_width, 1)
        self.out = nn.Conv2d(heads * head_width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        _, _, height, width = x.shape
        is_global = height * width <= self.max_tokens
        window = (height, width) if is_global else (self.window, self.window)
        return x + self.out(attend_in_windows(self.qkv(self.norm(x)), self.heads, window))
