"""The cosine and the sine, in a form that older releases of ONNX Runtime can load."""

from torch import Tensor

from dp_kernels._core.internals import is_exporting


def cos_and_sin(angle: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (cos, sin). An export uses only Sin, as ONNX Runtime 1.24 lacks float64 Cos."""
    cos = 1 - 2 * (angle / 2).sin().square() if is_exporting() else angle.cos()
    return cos, angle.sin()
