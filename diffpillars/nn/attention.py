"""Self-attention over a feature map: global when it is small, and in windows when it is large."""

from torch import Tensor, nn

import dp_kernels
from diffpillars.nn.layers import Biased, Norm, Pointwise


class SelfAttention(nn.Module):
    """A residual block of GroupNorm and multi-head self-attention."""

    def __init__(
        self, width: int, groups: int, heads: int, head_width: int, max_tokens: int, window: int
    ) -> None:
        super().__init__()
        self.heads = heads
        self.max_tokens = max_tokens
        self.window = window
        self.norm = Norm(groups, width)
        self.qkv = Pointwise(width, 3 * heads * head_width)
        self.out = Pointwise(heads * head_width, width)

    def forward(self, x: Biased) -> Tensor:
        _, _, height, width = x.map.shape
        window = max(height, width) if height * width <= self.max_tokens else self.window
        attended = dp_kernels.window_attention(self.qkv(self.norm(x)), self.heads, window)
        return x.map + self.out(attended, extra_bias=x.bias)
