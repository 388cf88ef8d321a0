"""The attention functions of `flash_attn`, versions 1 and 2, and its helpers for padding.

A batch is ``[B, S, heads, d]``. In the `varlen` and `unpadded` forms the samples are joined into
``[ΣS, heads, d]``, and their bounds are given as cumulative lengths ``[B + 1]``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels import attention
from dp_kernels.compat._shared import call_without_autocast

# The options that we lack, and the values with which they do nothing.
IDLE_OPTIONS = {
    "window_size": (-1, -1),
    "softcap": 0,
    "alibi_slopes": None,
    "block_table": None,
    "return_attn_probs": False,
}


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    scale: float | None,
    shift: Tensor | int | None,
    options: dict[str, Any],
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Takes ``[B, heads, S, d]``, and returns ``[B, S, heads, d]`` with any strides.

    With a `shift`, query i sees only the keys up to i + shift.
    """
    for name, value in options.items():
        is_idle = (
            name in IDLE_OPTIONS and not torch.is_tensor(value) and value == IDLE_OPTIONS[name]
        )
        if not is_idle and name != "deterministic":
            raise NotImplementedError(f"dp_kernels has no stand-in for flash_attn's {name}")
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1:  # several heads of queries share one of keys
        k = k.repeat_interleave(repeats, dim=1)
        v = v.repeat_interleave(repeats, dim=1)
    mask = None
    if shift is not None:
        queries = torch.arange(q.shape[2], device=q.device)
        mask = torch.arange(k.shape[2], device=q.device) <= queries[:, None] + shift
    result = call_without_autocast(
        attention, q, k, v, scale=scale, key_lengths=key_lengths, mask=mask, dropout=dropout
    )
    return result.transpose(1, 2)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    shift = k.shape[1] - q.shape[1] if causal else None
    by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return _attend(*by_head, dropout_p, softmax_scale, shift, options).contiguous()


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(dim=2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(dim=2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def _padded(rows: Tensor, bounds: Tensor, batch: int, longest: int) -> Tensor:
    """Returns joined samples as a batch. A short one is followed by rows that are not its own."""
    count, *row = rows.shape
    if count == batch * longest:
        return rows.view(batch, longest, *row)
    places = bounds[:-1, None] + torch.arange(longest, device=rows.device)
    return rows[places.clamp_(max=count - 1)]


def _joined(padded: Tensor, bounds: Tensor, count: int) -> Tensor:
    """The inverse of `_padded`, for `count` rows in all."""
    batch, longest, _, _ = padded.shape
    if count == batch * longest:
        return padded.flatten(0, 1).contiguous()
    rows = torch.arange(count, dtype=bounds.dtype, device=bounds.device)
    samples = torch.searchsorted(bounds, rows, right=True) - 1
    return padded[samples, rows - bounds[samples]]


def joined_forms(stem: str, *, aligns_ends: bool) -> dict[str, Callable[..., Tensor]]:
    """Returns one version's three functions on joined samples, by name.

    A causal mask aligns the last query with the last key if `aligns_ends`, or else the first two.
    """

    def kv_packed(
        q: Tensor,
        kv: Tensor | tuple[Tensor, Tensor],
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        **options: Any,
    ) -> Tensor:
        batch = cu_seqlens_q.numel() - 1
        queries = _padded(q, cu_seqlens_q, batch, max_seqlen_q).transpose(1, 2)
        if isinstance(kv, tuple):
            count = kv[0].shape[0]
            keys, values = (
                _padded(t, cu_seqlens_k, batch, max_seqlen_k).transpose(1, 2) for t in kv
            )
        else:
            count = kv.shape[0]
            both = _padded(kv, cu_seqlens_k, batch, max_seqlen_k)
            keys, values = both.transpose(1, 3).unbind(2)
        key_lengths = None if count == batch * max_seqlen_k else cu_seqlens_k.diff()
        shift: Tensor | int | None = 0 if causal else None
        if causal and aligns_ends:
            shift = (cu_seqlens_k - cu_seqlens_q).diff().view(-1, 1, 1, 1)
        result = _attend(
            queries, keys, values, dropout_p, softmax_scale, shift, options, key_lengths
        )
        return _joined(result, cu_seqlens_q, q.shape[0])

    def separate(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return kv_packed(q, (k, v), *args, **kwargs)

    def qkv_packed(
        qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        q, k, v = qkv.unbind(dim=1)
        return separate(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)

    return {
        f"{stem}_func": separate,
        f"{stem}_kvpacked_func": kv_packed,
        f"{stem}_qkvpacked_func": qkv_packed,
    }


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Returns the rows where the mask is set, their flat indices, their bounds and the longest."""
    lengths = attention_mask.sum(dim=1)
    indices = attention_mask.flatten().nonzero().squeeze(1)
    bounds = F.pad(lengths.cumsum(dim=0), (1, 0)).int()
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, bounds, int(lengths.max())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    zeros = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return zeros.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
