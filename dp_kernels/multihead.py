"""PyTorch's multi-head attention layer, on `attention`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dp_kernels.attention import attention
from dp_kernels.checks import FLOATS, Arguments

MASK_DTYPES = torch.bool, *FLOATS


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on `attention`, with the same parameters and state dict.

    It never stores the attention weights, so it returns None in their place. It has no
    `add_bias_kv` or `add_zero_attn`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            kdim=kdim,
            vdim=vdim,
            batch_first=batch_first,
            device=device,
            dtype=dtype,
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """Takes the arguments of PyTorch's layer. As there, True in a mask *hides* a key.

        Args:
            query: ``[N, B, embed_dim]``, or ``[B, N, embed_dim]`` with `batch_first`, or
                ``[N, embed_dim]`` for one sample. `key` and `value` are alike, with M tokens.
            key_padding_mask: ``[B, M]``, boolean or additive.
            need_weights: It must be False, and so `average_attn_weights` has no effect.
            attn_mask: ``[N, M]`` or ``[B·num_heads, N, M]``, boolean or additive.
            is_causal: Only a hint that `attn_mask` is causal, as in PyTorch.
        """
        check = Arguments("MultiheadAttention")
        if need_weights:
            raise ValueError(f"{check.op}: stores no weights, so need_weights must be False")
        if is_causal and attn_mask is None:
            raise ValueError(f"{check.op}: is_causal is only a hint, and needs an attn_mask")
        check.instance("query", query, Tensor)
        is_batched = query.dim() != 2
        layout = "B {} {}" if self.batch_first else "{} B {}"
        layout = layout if is_batched else "{} {}"
        check.tensor("query", query, layout.format("N", self.embed_dim))
        check.tensor("key", key, layout.format("M", self.kdim))
        check.tensor("value", value, layout.format("M", self.vdim))

        masks = []
        if key_padding_mask is not None:
            axes = "B M" if is_batched else "M"
            check.tensor("key_padding_mask", key_padding_mask, axes, MASK_DTYPES)
            masks.append(key_padding_mask[..., None, None, :])
        if attn_mask is not None:
            masks.append(self._by_head(check, attn_mask))

        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        dropout = self.dropout if self.training else 0.0
        out = attention(q, k, v, mask=_joined(masks), dropout=dropout).transpose(1, 2)
        if not is_batched:
            out = out[0]
        elif not self.batch_first:
            out = out.transpose(0, 1)
        return self.out_proj(out.flatten(-2)), None

    def _by_head(self, check: Arguments, attn_mask: Tensor) -> Tensor:
        """Checks `attn_mask`, and returns it as ``[N, M]`` or ``[B, heads, N, M]``."""
        check.instance("attn_mask", attn_mask, Tensor)
        if attn_mask.dim() != 3:
            check.tensor("attn_mask", attn_mask, "N M", MASK_DTYPES)
            return attn_mask
        batch = check.sizes.get("B", 1)
        check.sizes["B·num_heads"] = batch * self.num_heads
        check.tensor("attn_mask", attn_mask, "B·num_heads N M", MASK_DTYPES)
        return attn_mask.unflatten(0, (batch, self.num_heads))

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif inputs[0] is inputs[1] and inputs[1] is inputs[2]:
            return list(F.linear(inputs[0], self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        else:
            weights = list(self.in_proj_weight.chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [F.linear(*each) for each in zip(inputs, weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """Returns a view of the tokens as ``[B, heads, N, d]``."""
        if x.dim() == 2:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)


def _joined(masks: list[Tensor]) -> Tensor | None:
    """Returns the one mask for `attention` that stands for up to two of PyTorch's layer."""
    if not masks:
        return None
    first, *others = sorted(masks, key=lambda mask: mask.dtype == torch.bool)
    if first.dtype == torch.bool:
        return ~(first | others[0]) if others else ~first
    if not others:
        return first
    if others[0].dtype == torch.bool:
        return torch.where(others[0], -torch.inf, first)
    return first + others[0]
