"""mmcv's sigmoid focal loss, entry by entry. Its caller reduces it."""

from torch import Tensor

from dp_kernels.compat._focal import losses, slopes
from dp_kernels.compat._stand_ins.buffers import fill


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    fill(output, losses(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    fill(grad_input, slopes(input, target, weight, gamma, alpha))
