"""mmcv's sigmoid focal loss, for logits ``[N, C]`` and labels ``[N]``.

A label outside 0..C − 1 is background. `weight`, unless it is empty, gives each row its label's
weight. A row of background then has the weight 1, where mmcv reads outside the tensor.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dp_kernels.checks import INTEGERS, Arguments, widened

TINY = torch.finfo(torch.float32).tiny  # mmcv's floor under the logarithm


def _probabilities(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns where the label's class is, and each entry's chance of being right and wrong."""
    is_label = target.unsqueeze(1) == torch.arange(input.shape[1], device=input.device)
    present = input.to(widened(input.dtype)).sigmoid()
    absent = 1 - present
    return is_label, present.where(is_label, absent), absent.where(is_label, present)


def _weighted(values: Tensor, is_label: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None or not weight.numel():
        return values
    return values.mul_(weight.where(is_label, 1).prod(dim=1, keepdim=True))


def losses(
    input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float
) -> Tensor:
    """Returns each entry's loss, in at least float32."""
    is_label, right, wrong = _probabilities(input, target)
    loss = wrong.pow_(gamma).mul_(right.clamp_(min=TINY).log_())
    balanced = (loss * -alpha).where(is_label, loss * (alpha - 1))
    return _weighted(balanced, is_label, weight)


def slopes(
    input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float
) -> Tensor:
    """Returns the derivative of each entry's loss. As in mmcv, the floor does not flatten it."""
    is_label, right, wrong = _probabilities(input, target)
    slope = wrong.addcmul(right, right.clamp(min=TINY).log_(), value=-gamma)
    slope.mul_(wrong.pow_(gamma))
    balanced = (slope * -alpha).where(is_label, slope * (1 - alpha))
    return _weighted(balanced, is_label, weight)


class _FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float
    ) -> Tensor:
        ctx.save_for_backward(input, target, weight)
        ctx.options = gamma, alpha
        return losses(input, target, weight, gamma, alpha).to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return slopes(*ctx.saved_tensors, *ctx.options).mul_(grad), None, None, None, None


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Returns the focal loss of logits ``[N, C]``. A label outside 0..C − 1 is background.

    Args:
        weight: ``[C]``, which gives each row the weight of its label, or 1 if that is background.
        reduction: "none", "sum", or "mean", which divides the sum by N.
    """
    check = Arguments("sigmoid_focal_loss")
    check.tensor("input", input, "N C")
    check.tensor("target", target, "N", INTEGERS)
    if weight is not None:
        check.tensor("weight", weight, "C")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(
            f'sigmoid_focal_loss: reduction must be "none", "sum" or "mean", got {reduction!r}'
        )
    loss = _FocalLoss.apply(input, target, weight, gamma, alpha)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / len(input)


class SigmoidFocalLoss(nn.Module):
    """`sigmoid_focal_loss` with its options."""

    weight: Tensor | None

    def __init__(
        self, gamma: float, alpha: float, weight: Tensor | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.gamma = gamma
        self.alpha = alpha
        self.reduction = reduction
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options = self.gamma, self.alpha, self.weight, self.reduction
        return sigmoid_focal_loss(input, target, *options)
