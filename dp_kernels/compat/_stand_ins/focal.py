"""mmcv's sigmoid focal loss, for logits ``[N, C]`` and labels ``[N]``.

A label outside 0..C − 1 is background. `weight` is empty, or gives each row its label's weight. A
row of background then has the weight 1, where mmcv reads outside the tensor.
"""

import torch
from torch import Tensor

from dp_kernels.checks import widened
from dp_kernels.compat._stand_ins.buffers import fill

TINY = torch.finfo(torch.float32).tiny  # mmcv's floor under the logarithm


def _probabilities(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns where the label's class is, and each entry's chance of being right and wrong."""
    is_label = target.unsqueeze(1) == torch.arange(input.shape[1], device=input.device)
    present = input.to(widened(input.dtype)).sigmoid()
    absent = 1 - present
    return is_label, present.where(is_label, absent), absent.where(is_label, present)


def _weighted(values: Tensor, is_label: Tensor, weight: Tensor) -> Tensor:
    if not weight.numel():
        return values
    return values.mul_(weight.where(is_label, 1).prod(dim=1, keepdim=True))


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    is_label, right, wrong = _probabilities(input, target)
    loss = wrong.pow_(gamma).mul_(right.clamp_(min=TINY).log_())
    balanced = (loss * -alpha).where(is_label, loss * (alpha - 1))
    fill(output, _weighted(balanced, is_label, weight))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Writes each entry's derivative. The caller multiplies it by the incoming gradient."""
    is_label, right, wrong = _probabilities(input, target)
    slope = wrong.addcmul(right, right.clamp(min=TINY).log_(), value=-gamma)
    slope.mul_(wrong.pow_(gamma))
    balanced = (slope * -alpha).where(is_label, slope * (1 - alpha))
    fill(grad_input, _weighted(balanced, is_label, weight))
