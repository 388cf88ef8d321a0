"""The calls that `attention` leaves to PyTorch's `scaled_dot_product_attention` (SDPA).

Those are sequences of equal length on a GPU whose table says that SDPA is the faster.
"""

from functools import partial

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled, mem_efficient_sdp_enabled
from torch.nn import functional as F

from dp_kernels._core import internals
from dp_kernels.tuning.tables import choice_of, entry_name

WIDTHS = 32, 64, 128  # which have entries in the tables
LONGEST_GRID_AXIS = 65535  # SDPA launches with the batch and the heads on axes of this length


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, dropout: float
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        # For cuDNN, torch 2.10 uses a finite term, so a query without keys would see them all.
        mask = torch.where(mask, q.new_zeros(()), -torch.inf)
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    if out.requires_grad:
        # torch 2.11 reuses cuDNN's plan for a gradient with other strides, and then misreads it.
        out.register_hook(partial(_with_strides, out.stride()))
    return out


def _with_strides(strides: tuple[int, ...], grad: Tensor | None) -> Tensor | None:
    if grad is None or grad.stride() == strides:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def is_enabled(dtype: torch.dtype, mask: Tensor | None = None) -> bool:
    """Whether SDPA's fused kernel for such a call is switched on. `sdpa_kernel` can change that."""
    if dtype.itemsize == 2 and mask is None:
        return flash_sdp_enabled()
    return mem_efficient_sdp_enabled()


def is_faster(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> bool:
    """Whether SDPA should take these inputs once they are cast to `dtype`, if it `is_enabled`.

    With dropout, the answer must not depend on which inputs need gradients. Reentrant checkpointing
    makes a call first without them and then with them, and SDPA's draws are not ours.
    """
    if not q.is_cuda or torch.compiler.is_compiling() or internals.is_intercepted():
        return False
    if torch.are_deterministic_algorithms_enabled() or not _has_fused_kernel(q, k, v):
        return False
    if dropout == 1:  # SDPA's fused kernels would divide by zero.
        return False
    if mask is not None and not _suits_mask(mask, q, k, dtype, dropout):
        return False
    needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    is_training = needs_gradients or dropout > 0
    subject = "plain_attention_with_gradients" if is_training else "plain_attention"
    width = next(width for width in WIDTHS if width >= q.shape[3])
    return choice_of(entry_name(subject, dtype, width), q.device) == "sdpa"


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether a fused kernel takes these layouts. Without one, SDPA would store all the scores."""
    if q.shape[3] % 8 or max(q.shape[:2]) > LONGEST_GRID_AXIS:
        return False
    return all(_is_aligned(t) and 0 < t.numel() < 2**31 for t in (q, k, v))


def _suits_mask(mask: Tensor, q: Tensor, k: Tensor, dtype: torch.dtype, dropout: float) -> bool:
    """Whether a fused kernel takes this mask, and gives its gradient without storing any more."""
    keys = k.shape[2]
    scores = q.shape[:3].numel() * keys
    if mask.dtype not in (torch.bool, dtype) or mask.shape[-1:] != (keys,) or scores >= 2**31:
        return False
    if not mask.is_contiguous() or mask.storage_offset() % 8:
        return False
    # With a mask and half a tile of 128 keys left over, cuDNN's gradient of q can be NaN.
    if dtype.itemsize == 2 and keys % 128 == 64:
        return False
    if dropout and mask.is_floating_point():  # It may need a gradient when the call is repeated.
        return False
    if mask.requires_grad and torch.is_grad_enabled():
        return q.requires_grad and mask.numel() == scores
    return True


def _is_aligned(tensor: Tensor) -> bool:
    steps = tensor.storage_offset(), *tensor.stride()[:3]
    return tensor.stride(3) == 1 and all(step % 8 == 0 for step in steps) and 0 not in steps[1:]
