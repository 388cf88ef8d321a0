"""Ray tracing of analytic shapes: a path tracer, and a G-buffer for deferred shading."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import checked
from dp_kernels.checks import INTEGERS, Arguments
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare
from dp_kernels.structures import Ground, Lamps, Materials, Raster, Shapes, Surfaces

_MATERIAL_COLUMNS = 13  # as in csrc/trace/surfaces.h
# The kernels find a surface to within 0.04% of the shape's radius, so a ray that grazes a shape may
# hit it in the reference and miss it in the kernel.
_TOLERANCES = {"tolerance": 5e-3, "outlier_fraction": 0.02}


@CudaKernel
def _trace_scenes(
    shapes: Tensor,
    lamps: Tensor,
    projection: Tensor,
    seeds: Tensor,
    ground: list[float],
    height: int,
    width: int,
    samples: int,
    bounces: int,
) -> tuple[Tensor, Tensor, Tensor]:
    pixels = (shapes.shape[0], height, width)
    return shapes.new_empty(*pixels, 3), shapes.new_empty(pixels), seeds.new_empty(pixels)


@CudaKernel
def _trace_surfaces(
    shapes: Tensor,
    lamps: Tensor,
    projection: Tensor,
    ground: list[float],
    height: int,
    width: int,
    samples: int,
) -> tuple[Tensor, Tensor]:
    values = shapes.new_empty(shapes.shape[0], 2, 6 + lamps.shape[1], height, width)
    return values, shapes.new_empty(shapes.shape[0], 2, height, width, dtype=torch.int64)


def _surfaces_example(make: Examples) -> dict[str, Any]:
    boxes = make.boxes(2, 3)
    size = make.sizes((5, 8), (18, 27))
    boxes[..., 4] = boxes[..., 3]  # as a cylinder needs
    position = make.constant(2, 2, 3)
    side = make.constant(2, 2)
    power = make.constant(2, 2, 3)
    return {
        "shapes": Shapes(boxes, make.constant(2, 3) > 0.5, make.constant(2, 3) / 4),
        "lamps": Lamps(position + 4, side + 1, power * 99),
        "ground": Ground(0.8, 2.7, 4.0, 9.0),
        "projection": make.projections(size),
        "size": size,
    }


def _scenes_example(make: Examples) -> dict[str, Any]:
    diffuse, rough, sharp = make.constant(3, 2, 3, 3) / 3
    alpha = make.constant(2, 3, 2)
    sheen = make.constant(2, 3)
    stretch = make.constant(2, 3)
    materials = Materials(diffuse, rough, sharp, alpha + 0.01, sheen, stretch + 0.5)
    return _surfaces_example(make) | {"materials": materials, "seeds": make.tensor([0, 1])}


@declare(_trace_scenes, _scenes_example, **_TOLERANCES)
def trace_scenes(
    shapes: Shapes,
    materials: Materials,
    lamps: Lamps,
    ground: Ground,
    projection: Tensor,
    size: tuple[int, int],
    seeds: Tensor,
    *,
    samples: int = 16,
    bounces: int = 3,
) -> Raster:
    """Path-traces B scenes under a black sky, in float32. It is not differentiable.

    Args:
        projection: ``[B, 3, 4]``.
        size: (height, width).
        seeds: ``[B]`` integers. A picture depends on its own scene and seed alone.
        samples: paths per pixel. With 0, only depth and mask are traced.
        bounces: how many times a path may scatter after the first surface.

    Returns:
        Linear radiance ``[B, 3, H, W]``, with the depth and the shape at each pixel's centre.
        The ground has a depth, and -1 in the mask.
    """
    scene = shapes, lamps, projection, size
    call = _check_scenes("trace_scenes", materials, seeds, samples, bounces, *scene)
    diffuse, rough, sharp, alpha, sheen, stretch = materials
    sheen = torch.zeros_like(shapes.bevel) if sheen is None else sheen
    stretch = torch.ones_like(shapes.bevel) if stretch is None else stretch
    material_columns = diffuse, rough, sharp, alpha, sheen[..., None], stretch[..., None]
    tensors = (
        *_packed_scene(shapes, lamps, projection, *material_columns),
        seeds.long().contiguous(),
    )
    image, depth, mask = call.run(_trace_scenes, *tensors, list(ground), *size, samples, bounces)
    return Raster(image.permute(0, 3, 1, 2), depth, mask)


@declare(_trace_surfaces, _surfaces_example, **_TOLERANCES)
def trace_surfaces(
    shapes: Shapes,
    lamps: Lamps,
    ground: Ground,
    projection: Tensor,
    size: tuple[int, int],
    *,
    samples: int = 8,
) -> tuple[Surfaces, Surfaces]:
    """Returns the geometry and direct light at each pixel's centre, in float32, without gradients.

    Args:
        projection: ``[B, 3, 4]``.
        size: (height, width).
        samples: shadow rays per pixel and lamp, to points that every pixel shares.

    Returns:
        Two G-buffers: what the camera sees, and what it would see if the shapes were mirrors.
    """
    call = _check_surfaces("trace_surfaces", samples, shapes, lamps, projection, size)
    unread = shapes.bevel[..., None].expand(-1, -1, _MATERIAL_COLUMNS)
    tensors = _packed_scene(shapes, lamps, projection, unread)
    values, mask = call.run(_trace_surfaces, *tensors, list(ground), *size, samples)
    return _surfaces(values[:, 0], mask[:, 0]), _surfaces(values[:, 1], mask[:, 1])


def _surfaces(values: Tensor, mask: Tensor) -> Surfaces:
    point, normal, irradiance = values.tensor_split((3, 6), dim=1)
    return Surfaces(point, normal, irradiance, mask)


@checked
def _check_scenes(
    check: Arguments, materials: Materials, seeds: Tensor, samples: int, bounces: int, *scene: Any
) -> None:
    _check_scene(check, *scene)
    layouts = "B N 3", "B N 3", "B N 3", "B N 2", "B N", "B N"
    for name, value, layout in zip(Materials._fields, materials, layouts, strict=True):
        if value is not None or name not in Materials._field_defaults:
            _check_constant(check, f"materials.{name}", value, layout)
    check.tensor("seeds", seeds, "B", INTEGERS)
    check.count("samples", samples, least=0)
    check.count("bounces", bounces, least=0)


@checked
def _check_surfaces(check: Arguments, samples: int, *scene: Any) -> None:
    _check_scene(check, *scene)
    check.count("samples", samples, least=1)


def _check_scene(
    check: Arguments, shapes: Shapes, lamps: Lamps, projection: Tensor, size: tuple[int, int]
) -> None:
    _check_constant(check, "shapes.boxes", shapes.boxes, "B N 7")
    check.tensor("shapes.cylinder", shapes.cylinder, "B N", (torch.bool,))
    _check_constant(check, "shapes.bevel", shapes.bevel, "B N")
    for name, value in lamps._asdict().items():
        _check_constant(check, f"lamps.{name}", value, "B L" if name == "side" else "B L 3")
    _check_constant(check, "projection", projection, "B 3 4")
    check.image_size(size)


def _check_constant(check: Arguments, name: str, value: Any, layout: str) -> None:
    check.tensor(name, value, layout)
    check.constant(name, value)


def _packed_scene(
    shapes: Shapes, lamps: Lamps, projection: Tensor, *materials: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the shapes and the lamps packed into one row each, and the float64 projection."""
    shape_rows = _packed(
        shapes.boxes, shapes.cylinder[..., None], shapes.bevel[..., None], *materials
    )
    lamp_rows = _packed(lamps.position, lamps.side[..., None], lamps.power)
    return shape_rows, lamp_rows, projection.double().contiguous()


def _packed(*columns: Tensor) -> Tensor:
    return torch.cat([column.float() for column in columns], dim=-1).contiguous()
