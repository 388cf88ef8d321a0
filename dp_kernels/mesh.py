"""Draws triangle meshes into cameras."""

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments, widened
from dp_kernels.structures import MeshRaster


def rasterize_meshes(
    vertices: Tensor, faces: Tensor, projection: Tensor, size: tuple[int, int]
) -> MeshRaster:
    """Finds the nearest triangle on the ray through each pixel's centre. There is no gradient.

    Both sides of a triangle are drawn, with its edges, so a closed mesh has no gaps. Of one that
    crosses the camera's plane, the part in front is drawn. Depths are compared in float32, and
    ties go to the lower face. A face with an index out of range, or with a vertex that is not
    finite, is never drawn, so -1 serves as padding.

    Args:
        vertices: ``[B, V, 3]``, or ``[V, 3]`` for all views.
        faces: ``[B, F, 3]`` or ``[F, 3]``: integer indices of vertices, from 0.
        projection: ``[B, 3, 4]``.
        size: (height, width).
    """
    check = Arguments("rasterize_meshes")
    check.tensor("projection", projection, "B 3 4")
    check.tensor("vertices", vertices, "B V 3" if getattr(vertices, "ndim", 3) > 2 else "V 3")
    check.tensor("faces", faces, "B F 3" if getattr(faces, "ndim", 3) > 2 else "F 3", INTEGERS)
    check.image_size(size)
    check.constant("vertices", vertices)
    check.constant("projection", projection)
    given = vertices.to(widened(vertices.dtype)), faces.long(), projection.double()
    kernel = torch.ops.dp_kernels.rasterize_meshes.default
    return MeshRaster(*kernel(*(t.contiguous() for t in given), *size))


@torch.library.register_fake("dp_kernels::rasterize_meshes")
def _(
    vertices: Tensor, faces: Tensor, projection: Tensor, height: int, width: int
) -> tuple[Tensor, ...]:
    dtypes = torch.bool, torch.float32, torch.int64
    return tuple(vertices.new_empty(projection.shape[0], height, width, dtype=d) for d in dtypes)
