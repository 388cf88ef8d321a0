"""Rays through analytic shapes: a path tracer, and the geometry for deferred shading."""

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments
from dp_kernels.structures import Ground, Lamps, Materials, Raster, Shapes, Surfaces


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
    """Renders B scenes under a black sky, in float32. It is not differentiable.

    Args:
        projection: ``[B, 3, 4]``.
        size: (height, width).
        seeds: ``[B]`` integers. A picture depends on its own scene and seed alone.
        samples: paths per pixel. With 0, only depth and mask are traced.
        bounces: scatterings after the first surface.

    Returns:
        Linear radiance ``[B, 3, H, W]``, with the depth and the shape at each pixel's centre.
        The ground has a depth, and -1 in the mask.
    """
    check = Arguments("trace_scenes")
    solids, lights, projection = _kernel_inputs(check, shapes, materials, lamps, projection, size)
    check.tensor("seeds", seeds, "B", INTEGERS)
    check.count("samples", samples, least=0)
    check.count("bounces", bounces, least=0)
    image, depth, mask = torch.ops.dp_kernels.trace_scenes(
        solids, lights, projection, seeds.long().contiguous(), list(ground), *size, samples, bounces
    )
    return Raster(image.permute(0, 3, 1, 2), depth, mask)


def trace_surfaces(
    shapes: Shapes,
    lamps: Lamps,
    ground: Ground,
    projection: Tensor,
    size: tuple[int, int],
    *,
    samples: int = 8,
) -> tuple[Surfaces, Surfaces]:
    """The geometry and direct light at each pixel's centre, in float32. It is not differentiable.

    Args:
        projection: ``[B, 3, 4]``.
        size: (height, width).
        samples: shadow rays per pixel and lamp, to points that every pixel shares.

    Returns:
        What the camera sees, and what it would see in the shapes if they were mirrors.
    """
    check = Arguments("trace_surfaces")
    solids, lights, projection = _kernel_inputs(check, shapes, None, lamps, projection, size)
    check.count("samples", samples, least=1)
    values, mask = torch.ops.dp_kernels.trace_surfaces(
        solids, lights, projection, list(ground), *size, samples
    )
    seen, mirrored = (
        Surfaces(values[:, k, :3], values[:, k, 3:6], values[:, k, 6:], mask[:, k]) for k in (0, 1)
    )
    return seen, mirrored


def _kernel_inputs(
    check: Arguments,
    shapes: Shapes,
    materials: Materials | None,
    lamps: Lamps,
    projection: Tensor,
    size: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Checks a scene, and gives the kernels' rows of shapes and of lamps, and their projection."""
    check.tensor("shapes.boxes", shapes.boxes, "B N 7")
    check.tensor("shapes.cylinder", shapes.cylinder, "B N", (torch.bool,))
    check.tensor("shapes.bevel", shapes.bevel, "B N")
    ones = torch.ones_like(shapes.bevel)
    if materials is None:
        finish = [ones[..., None].expand(-1, -1, 13)]  # never read
    else:
        *lobes, sheen, stretch = materials
        extras = 0 * ones if sheen is None else sheen, ones if stretch is None else stretch
        layouts = "B N 3", "B N 3", "B N 3", "B N 2", "B N", "B N"
        for name, value, layout in zip(Materials._fields, (*lobes, *extras), layouts, strict=True):
            check.tensor(f"materials.{name}", value, layout)
        finish = [*lobes, *(value[..., None] for value in extras)]
    for name, value in lamps._asdict().items():
        check.tensor(f"lamps.{name}", value, "B L" if name == "side" else "B L 3")
    check.tensor("projection", projection, "B 3 4")
    check.image_size(size)

    solids = _packed(shapes.boxes, shapes.cylinder[..., None], shapes.bevel[..., None], *finish)
    lights = _packed(lamps.position, lamps.side[..., None], lamps.power)
    for name, value in {"shapes": solids, "lamps": lights, "projection": projection}.items():
        check.constant(name, value)
    return solids, lights, projection.double().contiguous()


def _packed(*columns: Tensor) -> Tensor:
    return torch.cat([column.float() for column in columns], dim=-1).contiguous()


@torch.library.register_fake("dp_kernels::trace_scenes")
def _(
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


@torch.library.register_fake("dp_kernels::trace_surfaces")
def _(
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
