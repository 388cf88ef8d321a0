"""Converts between forms of a rotation in 3D, in differentiable PyTorch code.

A quaternion is ``[w, x, y, z]``, of any length but zero. A matrix rotates column vectors. An order
of Euler angles is three of the letters x, y and z. As in SciPy, lower case turns about the fixed
axes, and upper case about those that move with the body.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def quaternion_to_matrix(quaternion: Tensor) -> Tensor:
    w, x, y, z = (quaternion / quaternion.detach().abs().amax(-1, keepdim=True)).unbind(-1)
    scale = 2 / (w * w + x * x + y * y + z * z)
    rows = (
        (1 - scale * (y * y + z * z), scale * (x * y - w * z), scale * (x * z + w * y)),
        (scale * (x * y + w * z), 1 - scale * (x * x + z * z), scale * (y * z - w * x)),
        (scale * (x * z - w * y), scale * (y * z + w * x), 1 - scale * (x * x + y * y)),
    )
    return torch.stack([entry for row in rows for entry in row], dim=-1).unflatten(-1, (3, 3))


def matrix_to_quaternion(matrix: Tensor) -> Tensor:
    """Returns a quaternion of length 1.

    The entries of 4·q·qᵀ are sums of the matrix's. Each of its rows is a multiple of q, and the one
    with the largest diagonal entry is the most accurate.
    """
    trace = matrix.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    skew = (matrix - matrix.mT).roll((-2, -1), dims=(-2, -1)).diagonal(dim1=-2, dim2=-1)
    inner = matrix + matrix.mT + torch.diag_embed((1 - trace).expand_as(skew))
    first = torch.cat([1 + trace, skew], dim=-1)[..., None, :]
    outer = torch.cat([first, torch.cat([skew[..., None], inner], dim=-1)], dim=-2)
    best = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    return F.normalize(outer.take_along_dim(best, dim=-2).squeeze(-2), dim=-1)


def _fixed_axes(order: str) -> list[int]:
    """Returns the axes' numbers in the order of turns about fixed axes."""
    is_valid = isinstance(order, str) and len(order) == 3 and order[0] != order[1] != order[2]
    if not (is_valid and ({*order} <= {*"xyz"} or {*order} <= {*"XYZ"})):
        raise ValueError(
            "order must be three axes such as 'ZYX', for turns about the moving axes, or such as "
            f"'xyz', for turns about the fixed ones, with no axis twice in a row, got {order!r}"
        )
    return ["xyz".index(letter) for letter in (order if order.islower() else order.lower()[::-1])]


def euler_to_quaternion(angles: Tensor, order: str) -> Tensor:
    axes = _fixed_axes(order)
    halves = (angles if order.islower() else angles.flip(-1)) / 2
    w = torch.ones_like(angles[..., 0])
    v = [torch.zeros_like(angles[..., 0])] * 3
    for i, c, s in zip(axes, halves.cos().unbind(-1), halves.sin().unbind(-1), strict=True):
        j = (i + 1) % 3
        k = (i + 2) % 3
        w, v[i] = c * w - s * v[i], c * v[i] + s * w
        v[j], v[k] = c * v[j] - s * v[k], c * v[k] + s * v[j]
    return torch.stack([w, *v], dim=-1)


def quaternion_to_euler(quaternion: Tensor, order: str) -> Tensor:
    """Returns angles in [-π, π], by the method of Bernardes and Viollet (PLOS ONE, 2022).

    In gimbal lock they are one of the many sets that give the rotation.
    """
    i, j, k = _fixed_axes(order)
    w, *v = quaternion.unbind(-1)
    repeats = i == k
    k = 3 - i - j
    sign = (i - j) * (j - k) * (k - i) // 2
    a = w
    b = v[i]
    c = v[j]
    d = sign * v[k]
    if not repeats:
        a, b, c, d = a - c, b + d, c + a, d - b
    lengths = torch.stack([c, d, a, b], dim=-1).unflatten(-1, (2, 2)).norm(dim=-1)
    middle = 2 * torch.atan2(*lengths.unbind(-1))
    if not repeats:
        middle = middle - math.pi / 2
    # In gimbal lock one of these two is free. It is taken as 0, which has a finite gradient.
    half_sum = torch.atan2(b, a.where(lengths[..., 1] > 0, 1))
    half_difference = torch.atan2(d, c.where(lengths[..., 0] > 0, 1))
    last = (half_sum + half_difference) * (1 if repeats else sign)
    angles = torch.stack([half_sum - half_difference, middle, last], dim=-1)
    angles = angles - 2 * math.pi * (angles / (2 * math.pi)).round()
    return angles if order.islower() else angles.flip(-1)
