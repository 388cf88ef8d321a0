"""Returns results as compiled functions do, through tensors that the caller has allocated."""

from torch import Tensor


def fill(buffer: Tensor, values: Tensor) -> None:
    """Gives the buffer these values, which nothing else may hold. Only their shape may differ.

    Where it can, the buffer takes over their memory, which saves a copy and its launch.
    """
    shape = buffer.shape
    if values.shape != shape:
        values = values.reshape(shape)
    if buffer._base is None and values.dtype is buffer.dtype and values.is_contiguous():
        buffer.data = values
    else:
        buffer.copy_(values)
