"""The cosine and the sine, in a form that older releases of ONNX Runtime can load."""

from torch import Tensor

from dp_kernels.internals import is_exporting


def cos_and_sin(angle: Tensor) -> tuple[Tensor, Tensor]:
    """An exported graph finds both from sines, as ONNX Runtime 1.24 has no float64 Cos."""
    cos = 1 - 2 * (angle / 2).sin().square() if is_exporting() else angle.cos()
    return cos, angle.sin()
