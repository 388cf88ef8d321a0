"""Deformable convolution, in its first version and in the second, which has a mask."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from dp_kernels._core.examples import Examples
from dp_kernels._core.layouts import channels_last, empty_in_layout, empty_in_order
from dp_kernels._core.sampling import MAX_SIDE
from dp_kernels._core.windows import Pair, is_planar, pair
from dp_kernels.calls import checked
from dp_kernels.checks import Arguments, widened
from dp_kernels.dispatch import TritonKernel
from dp_kernels.ops import declare


@TritonKernel
def _deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
) -> Tensor:
    """The forward pass. `offset` and `mask` are float32, or float64 if `input` is.

    `window` has the stride, the padding and the dilation, each for the rows and then the columns.
    The result is contiguous if `planar`, and otherwise has its channels last.
    """
    shape = input.shape[0], weight.shape[0], *offset.shape[2:]
    return empty_in_order(input, shape, None if planar else channels_last(4))


@TritonKernel
def _deform_conv2d_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
    wants_inputs: bool,
    wants_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of the input, the offset and the mask, and that of the weight.

    Those that are not wanted are empty. Without a mask, it gives the gradient of a mask of ones.
    """
    grad_weight = weight.new_empty(weight.shape if wants_weight else 0)
    if not wants_inputs:
        return input.new_empty(0), offset.new_empty(0), offset.new_empty(0), grad_weight
    grad_mask = offset.new_empty(offset.shape[0], offset.shape[1] // 2, *offset.shape[2:])
    return empty_in_layout(input, planar), offset.new_empty(offset.shape), grad_mask, grad_weight


def _run_backward(
    grad: Tensor,
    tensors: Sequence[Any],
    options: Sequence[Any],
    wants_inputs: bool,
    wants_weight: bool,
) -> list[Tensor | None]:
    """Runs the backward kernel, and gives None for each gradient that is not wanted."""
    grads = _deform_conv2d_backward(grad, *tensors, *options, wants_inputs, wants_weight)
    has_mask = tensors[3] is not None
    wanted = wants_inputs, wants_inputs, wants_inputs and has_mask, wants_weight
    return [t if is_wanted else None for t, is_wanted in zip(grads, wanted, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, offset, weight, bias, mask, *options = inputs
    ctx.save_for_backward(input, offset, weight, mask)
    ctx.options = options
    ctx.has_mask = mask is not None
    ctx.has_bias = bias is not None


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    wants_inputs = needs[0] or needs[1] or (ctx.has_mask and needs[4])
    grad_input, grad_offset, grad_mask, grad_weight = _run_backward(
        grad, ctx.saved_tensors, ctx.options, wants_inputs, needs[2]
    )
    grad_bias = grad.sum(dim=(0, 2, 3)) if ctx.has_bias and needs[3] else None
    return grad_input, grad_offset, grad_weight, grad_bias, grad_mask, None, None


_deform_conv2d.differentiable(_save, _gradients)


def _example(make: Examples) -> dict[str, Any]:
    channels, outputs, height, width = make.sizes((4, 6, 5, 4), (160, 144, 13, 11))
    return {
        "input": make.leaf(2, channels, height, width),
        "offset": (3 * make.constant(2, 18, height, width) - 1.5).requires_grad_(),
        "weight": make.leaf(outputs, channels // 2, 3, 3),
        "bias": make.leaf(outputs),
        "padding": 1,
        "mask": make.leaf(2, 9, height, width),
    }


@declare(_deform_conv2d, _example, autocasts=True)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns a convolution whose taps read the input bilinearly, at learned offsets.

    The arguments and the results are those of ``torchvision.ops.deform_conv2d``. The input is zero
    outside the image, and so is a sample whose offset is not finite. Autocast lowers `input`,
    `weight` and `bias`, while offsets, masks and sums stay in float32. Gradients reach all five
    tensors. On a GPU that of `input` is deterministic only under
    ``torch.use_deterministic_algorithms(True)``.

    Args:
        input: ``[B, C, H, W]``.
        offset: ``[B, G·K·2, Ho, Wo]``: (dy, dx) in pixels, for each of the K = kh·kw taps. Each of
            G equal groups of consecutive input channels has its own.
        weight: ``[O, C / groups, kh, kw]``.
        bias: ``[O]``.
        stride: one number, or one for the rows and one for the columns. So are `padding` and
            `dilation`.
        mask: ``[B, G·K, Ho, Wo]``, which multiplies the samples. The first version has none.

    Returns:
        ``[B, O, Ho, Wo]``, with its channels last if those of `input` are, or else contiguous.
    """
    call = _check("deform_conv2d", input, offset, weight, bias, stride, padding, dilation, mask)
    input, weight, bias = call.autocast(input, weight, bias)
    offset, mask = _widen(input, offset, mask)
    return call.run(_deform_conv2d, input, offset, weight, bias, mask, *call.derived)


def deform_conv2d_gradients(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    mask: Tensor | None,
    wants_inputs: bool = True,
    wants_weight: bool = True,
) -> list[Tensor | None]:
    """Returns the gradients of `input`, `offset`, `mask` and `weight`, given that of the result.

    This is the backward kernel alone, for code that has an `autograd.Function` of its own. The
    first three are None unless `wants_inputs`, and the last unless `wants_weight`.
    """
    call = _check("deform_conv2d", input, offset, weight, None, stride, padding, dilation, mask)
    shape = [input.shape[0], weight.shape[0], *offset.shape[2:]]
    if list(grad.shape) != shape:
        raise ValueError(f"deform_conv2d: grad must have shape {shape}, got {list(grad.shape)}")
    input, weight = call.autocast(input, weight)
    offset, mask = _widen(input, offset, mask)
    tensors = input, offset, weight, mask
    return _run_backward(grad.to(input), tensors, call.derived, wants_inputs, wants_weight)


def _widen(input: Tensor, offset: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    exact = widened(input.dtype)
    return offset.to(exact), None if mask is None else mask.to(exact)


@checked
def _check(
    check: Arguments,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    mask: Tensor | None,
) -> tuple[list[int], bool]:
    """Returns the kernel's `window` and `planar`."""
    check.tensor("input", input, "B C H W")
    check.tensor("weight", weight, "O C/groups kh kw")
    if bias is not None:
        check.tensor("bias", bias, "O")
    _check_groups(check.op, input, weight)
    window = [
        *_check_pair(check, "stride", stride, least=1),
        *_check_pair(check, "padding", padding, least=0),
        *_check_pair(check, "dilation", dilation, least=1),
    ]
    check.sizes["Ho"] = _output_size(check.op, input, weight, window, axis=0)
    check.sizes["Wo"] = _output_size(check.op, input, weight, window, axis=1)
    check.tensor("offset", offset, "B G·K·2 Ho Wo")
    taps = weight.shape[2] * weight.shape[3]
    groups = offset.shape[1] // (2 * taps)
    if groups == 0 or offset.shape[1] % (2 * taps) or input.shape[1] % groups:
        raise ValueError(
            f"{check.op}: offset must have G·{2 * taps} channels for the {taps} taps of weight, "
            f"where G divides the {input.shape[1]} channels of input, got {offset.shape[1]}"
        )
    if mask is not None:
        check.sizes["G·K"] = groups * taps
        check.tensor("mask", mask, "B G·K Ho Wo")
    check.one_dtype(input=input, weight=weight, bias=bias)
    return window, is_planar(input)


def _check_groups(op: str, input: Tensor, weight: Tensor) -> None:
    channels = input.shape[1]
    outputs, per_group, down, across = weight.shape
    if per_group == 0 or down == 0 or across == 0:
        raise ValueError(f"{op}: weight must have channels and taps, got {list(weight.shape)}")
    groups = channels // per_group
    if groups == 0 or channels % per_group or outputs % groups:
        raise ValueError(
            f"{op}: weight must have shape [O, C/groups, kh, kw], where groups divides O and the "
            f"C={channels} channels of input, got {list(weight.shape)}"
        )


def _check_pair(check: Arguments, name: str, value: Pair, least: int) -> list[int]:
    both = pair(value)
    if len(both) != 2:
        raise TypeError(f"{check.op}: {name} must be one integer or two, got {value!r}")
    counts = [check.count(name, n, least) for n in both]
    if any(n > MAX_SIDE for n in counts):
        raise ValueError(f"{check.op}: {name} must be at most 2²², got {value}")
    return counts


def _output_size(op: str, input: Tensor, weight: Tensor, window: list[int], axis: int) -> int:
    stride, padding, dilation = window[axis::2]
    padded = input.shape[2 + axis] + 2 * padding
    span = dilation * (weight.shape[2 + axis] - 1) + 1
    if padded > MAX_SIDE or input.shape[2] * input.shape[3] >= 2**31:
        raise ValueError(
            f"{op}: takes padded sides up to 2²² and H·W below 2³¹, got an input of shape "
            f"{list(input.shape)} with a padding of {padding}"
        )
    if span > padded:
        raise ValueError(
            f"{op}: weight spans {span} pixels with its dilation, but input has only {padded} "
            "with its padding"
        )
    return (padded - span) // stride + 1


class DeformConv2d(nn.Module):
    """`deform_conv2d` with its weight and bias, in place of ``torchvision.ops.DeformConv2d``.

    The arguments, the parameters and their initial values are those of `nn.Conv2d`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        plain = nn.Conv2d(in_channels, out_channels, kernel_size, groups=groups, bias=bias)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = plain.kernel_size
        self.stride = pair(stride)
        self.padding = pair(padding)
        self.dilation = pair(dilation)
        self.groups = groups
        self.weight = plain.weight
        self.bias = plain.bias

    def reset_parameters(self) -> None:
        nn.Conv2d.reset_parameters(cast(nn.Conv2d, self))

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *window, mask)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )
