"""A path tracer for analytic shapes."""

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments
from dp_kernels.structures import Ground, Lamps, Materials, Raster, Shapes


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
    check.tensor("shapes.boxes", shapes.boxes, "B N 7")
    check.tensor("shapes.cylinder", shapes.cylinder, "B N", (torch.bool,))
    check.tensor("shapes.bevel", shapes.bevel, "B N")
    for name, value in materials._asdict().items():
        check.tensor(f"materials.{name}", value, "B N 2" if name == "alpha" else "B N 3")
    for name, value in lamps._asdict().items():
        check.tensor(f"lamps.{name}", value, "B L" if name == "side" else "B L 3")
    check.tensor("projection", projection, "B 3 4")
    check.tensor("seeds", seeds, "B", INTEGERS)
    check.image_size(size)
    check.count("samples", samples, least=0)
    check.count("bounces", bounces, least=0)

    solids = _packed(shapes.boxes, shapes.cylinder[..., None], shapes.bevel[..., None], *materials)
    lights = _packed(lamps.position, lamps.side[..., None], lamps.power)
    for name, value in {"shapes": solids, "lamps": lights, "projection": projection}.items():
        check.constant(name, value)
    projection, seeds = projection.double().contiguous(), seeds.long().contiguous()
    image, depth, mask = torch.ops.dp_kernels.trace_scenes(
        solids, lights, projection, seeds, list(ground), *size, samples, bounces
    )
    return Raster(image.permute(0, 3, 1, 2), depth, mask)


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
