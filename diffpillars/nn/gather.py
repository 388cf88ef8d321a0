"""Picks each image's own rows out of a batch."""

from torch import Tensor


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """The rows ``values[b, index[b]]``, from ``[B, L, ...]`` and ``[B, N]`` to ``[B, N, ...]``.

    B may stand for several axes.
    """
    axis = index.dim() - 1
    row_shape = values.shape[axis + 1 :]
    return values.gather(axis, unsqueezed_like(index, values).expand(*index.shape, *row_shape))


def gather_padded(values: Tensor, index: Tensor) -> Tensor:
    """Like `gather_rows`, but an index of -1 gives a row of zeros."""
    rows = gather_rows(values, index.clamp(min=0))
    return rows.masked_fill(unsqueezed_like(index < 0, rows), 0)


def unsqueezed_like(x: Tensor, other: Tensor) -> Tensor:
    """`x` with axes of length 1 at its end, until it has as many axes as `other`."""
    while x.dim() < other.dim():
        x = x[..., None]
    return x
