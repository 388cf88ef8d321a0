"""Rasterises triangle meshes into silhouettes, depth maps and face indices."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import checked
from dp_kernels.checks import INTEGERS, Arguments, as_real
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare
from dp_kernels.structures import MeshRaster


@CudaKernel
def _rasterize_meshes(
    vertices: Tensor, faces: Tensor, projection: Tensor, height: int, width: int
) -> tuple[Tensor, ...]:
    dtypes = torch.bool, torch.float32, torch.int64
    return tuple(vertices.new_empty(projection.shape[0], height, width, dtype=d) for d in dtypes)


def _example(make: Examples) -> dict[str, Any]:
    mesh = {
        "vertices": make.constant(2, 36, 3) * 8 - 4,
        "faces": make.tensor(range(36)).view(12, 3),
    }
    size = make.sizes((5, 8), (50, 77))
    return mesh | {"projection": make.projections(size), "size": size}


@declare(_rasterize_meshes, _example)
def rasterize_meshes(
    vertices: Tensor, faces: Tensor, projection: Tensor, size: tuple[int, int]
) -> MeshRaster:
    """Returns the silhouette, the depth and the nearest triangle's index, each ``[B, H, W]``.

    A pixel sees what the ray through its centre hits. There is no gradient. Both sides of a
    triangle are drawn, and so are its edges, so a closed mesh has no gaps. If a triangle crosses
    the camera's plane, the part in front is drawn. Depths are compared in float32, and ties go to
    the lower face index. A face with an index out of range, or with a vertex that is not finite, is
    never drawn, so -1 serves as padding.

    Args:
        vertices: ``[B, V, 3]``, or ``[V, 3]`` for all views.
        faces: ``[B, F, 3]`` or ``[F, 3]``: integer indices of vertices, from 0.
        projection: ``[B, 3, 4]``.
        size: (height, width).
    """
    call = _check("rasterize_meshes", vertices, faces, projection, size)
    given = as_real(vertices), faces.long().contiguous(), projection.double().contiguous()
    return MeshRaster(*call.run(_rasterize_meshes, *given, *size))


@checked
def _check(
    check: Arguments, vertices: Tensor, faces: Tensor, projection: Tensor, size: tuple[int, int]
) -> None:
    check.tensor("projection", projection, "B 3 4")
    check.tensor("vertices", vertices, "B V 3" if getattr(vertices, "ndim", 3) > 2 else "V 3")
    check.tensor("faces", faces, "B F 3" if getattr(faces, "ndim", 3) > 2 else "F 3", INTEGERS)
    check.image_size(size)
    check.constant("vertices", vertices)
    check.constant("projection", projection)
