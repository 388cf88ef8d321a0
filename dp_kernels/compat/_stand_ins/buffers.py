"""Returns results as compiled functions do, through tensors that the caller has allocated."""

from torch import Tensor

from dp_kernels._core.internals import shares_storage


def fill(buffer: Tensor, values: Tensor) -> None:
    """Gives the buffer these values, which nothing else may hold. Only their shape may differ.

    If nothing else sees the buffer's memory, it takes over theirs, which saves a copy and its
    launch. Some originals add to their buffers instead, but their callers pass zeros.
    """
    if values.shape != buffer.shape:
        values = values.reshape_as(buffer)
    is_alike = values.dtype is buffer.dtype and values.is_contiguous() and buffer.is_contiguous()
    if is_alike and not shares_storage(buffer) and (buffer.is_cuda or _is_not_an_array(buffer)):
        buffer.data = values
    else:
        buffer.copy_(values)


def _is_not_an_array(buffer: Tensor) -> bool:
    """torch cannot resize memory that it shares with NumPy."""
    return buffer.untyped_storage().resizable()
