"""The images, and the moves of one object, by which generators of CLEVR scenes are compared."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.datasets.clevr.records import NOMINAL_EYE, camera_at
from diffpillars.datasets.clevr.tracing import TraceInput, trace
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Scene
from diffpillars.structures.latents import Latents

MOVE = 1.5  # in CLEVR's units, which is about the side of a large object
OUTLINE_SCALE = 1.1  # a box is enlarged so much for its outline, as GIRAFFE's are
PATHS = 64  # for each pixel that is traced


class Drawn(NamedTuple):
    """A generator's images, and the first of them again with one object moved in each."""

    images: Tensor  # [B, 3, H, W]
    edited: Tensor  # [E, 3, H, W]
    outlines: Tensor  # [E, H, W] bool: the moved object's old and new outlines


def random_moves(count: int, seed: int) -> Tensor:
    """Offsets ``[count, 2]`` on the ground, of one length and in random directions."""
    turns = torch.rand(count, generator=torch.Generator().manual_seed(seed))
    return torch.view_as_real(torch.polar(torch.full_like(turns, MOVE), math.tau * turns))


def moves_in_image(moves: Tensor, size: tuple[int, int]) -> Tensor:
    """How far these moves from the origin carry an object, in shares of the width and height."""
    camera = camera_at(NOMINAL_EYE, *size)
    ends = F.pad(moves, (0, 1))
    return (camera.project(ends) - camera.project(0 * ends))[:, :2] / torch.tensor(size)


def box_outlines(scene: Scene, index: int, move: Sequence[float], size: tuple[int, int]) -> Tensor:
    """The pixels ``[H, W]`` that show an object's box, before or after it moves."""
    boxes = torch.stack([x.boxes[index] for x in (scene, scene.move(index, *move))])[None].float()
    boxes[..., 3:6] *= OUTLINE_SCALE
    projection = scene.camera.resized(*size).projection()[None]
    raster = dp_kernels.rasterize_pillars(
        boxes, boxes[..., :0], boxes.new_empty(1, 0), projection, (size[1], size[0])
    )
    return raster.mask[0] >= 0


def from_tracer(scenes: Any, moves: Tensor, device: torch.device) -> Drawn:
    """Traces a generated data set. An edit keeps the scene's seed, so most noise stays the same."""

    def traced(shot: TraceInput) -> Tensor:
        return trace([shot], PATHS, device).image[0].cpu()

    images = []
    edited = []
    outlines = []
    for i in progress_bar(range(len(scenes)), "trace", "scene"):
        record, (shot, *_) = scenes.describe(i)
        images.append(traced(shot))
        if i < len(moves):
            objects = [*shot.objects]
            dx, dy = moves[i].tolist()
            x, y, z = objects[index := i % len(objects)].center
            objects[index] = replace(objects[index], center=(x + dx, y + dy, z))
            edited.append(traced(shot._replace(objects=objects)))
            outlines.append(box_outlines(record.truth(shot.camera), index, (dx, dy), scenes.size))
    none = torch.empty(0)
    return Drawn(*(torch.stack(x) if x else none for x in (images, edited, outlines)))


def rendered(renderer: Any, scene: Scene, size: tuple[int, int] | None = None) -> Tensor:
    """The scene at the size that the renderer learned, and then box-filtered to any other."""
    image = renderer.render(scene, scene.camera.resized(*renderer.config.image_size)).float().cpu()
    return F.adaptive_avg_pool2d(image, (size[1], size[0])) if size else image


def from_prior(
    renderer: Any, scenes: Sequence[Scene], moves: Tensor, size: tuple[int, int]
) -> Drawn:
    images = [rendered(renderer, x, size) for x in progress_bar(scenes, "render", "scene")]
    edited = []
    outlines = []
    for i, (scene, move) in enumerate(zip(scenes, moves.tolist(), strict=False)):
        if not scene.objects:  # there is nothing to move, so this edit counts for nothing
            edited.append(images[i])
            outlines.append(torch.zeros(size[::-1], dtype=torch.bool))
            continue
        index = i % len(scene.objects)
        edited.append(rendered(renderer, scene.move(index, *move), size))
        outlines.append(box_outlines(scene, index, move, size))
    return Drawn(*map(torch.stack, (images, edited, outlines)))


def from_gan(gan: Any, latents: Latents, moves: Tensor) -> Drawn:
    """`moves` are in the units of the GAN's positions."""
    edited = []
    outlines = []
    for i, move in enumerate(moves):
        scene = Latents(*(field[i : i + 1] for field in latents))
        moved = scene.moved(slot := i % int(scene.present.sum()), move)
        edited.append(gan.render(moved)[0])
        outlines.append(gan.outlines(scene)[0, slot] | gan.outlines(moved)[0, slot])
    return Drawn(gan.render(latents).cpu(), *(torch.stack(x).cpu() for x in (edited, outlines)))
