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
from diffpillars.images import Size
from diffpillars.models.gans.base import SceneGan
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


def moves_in_image(moves: Tensor, size: Size) -> Tensor:
    """How far these moves from the origin carry an object, in shares of the width and height."""
    camera = camera_at(NOMINAL_EYE, width=size.width, height=size.height)
    ends = F.pad(moves, (0, 1))
    pixels = camera.project(ends) - camera.project(torch.zeros_like(ends))
    return pixels[:, :2] / torch.tensor([size.width, size.height])


def box_outlines(scene: Scene, index: int, move: Sequence[float], size: Size) -> Tensor:
    """The pixels ``[H, W]`` that show an object's box, before or after it moves."""
    moved = scene.move(index, *move)
    boxes = torch.stack([scene.boxes[index], moved.boxes[index]])[None].float()
    boxes[..., 3:6] *= OUTLINE_SCALE
    projection = scene.camera.with_size(size).projection()[None]
    raster = dp_kernels.rasterize_pillars(
        boxes, boxes[..., :0], boxes.new_empty(1, 0), projection, size
    )
    return raster.mask[0] >= 0


def object_centers(scenes: Any) -> list[Tensor]:
    """Where each generated scene shows its objects' centres, in shares of the width and height."""
    centers = []
    for i in range(len(scenes)):
        sample, _ = scenes.untraced(i)
        pixels = sample.camera.project(sample.instances.boxes[:, :3])[:, :2].float()
        height, width = sample.camera.size
        centers.append(pixels / torch.tensor([width, height]))
    return centers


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
            index = i % len(objects)
            x, y, z = objects[index].center
            objects[index] = replace(objects[index], center=(x + dx, y + dy, z))
            edited.append(traced(shot._replace(objects=objects)))
            truth = record.truth(shot.camera)
            outlines.append(box_outlines(truth, index, (dx, dy), shot.camera.size))
    return Drawn(_stacked(images), _stacked(edited), _stacked(outlines))


def rendered(renderer: Any, scene: Scene, size: Size | None = None) -> Tensor:
    """A render of the scene at the size that the renderer learned, box-filtered to any other."""
    camera = scene.camera.with_size(Size.from_option(renderer.config.image_size))
    image = renderer.render(scene, camera).float().cpu()
    return image if size is None else F.adaptive_avg_pool2d(image, size)


def from_prior(renderer: Any, scenes: Sequence[Scene], moves: Tensor, size: Size) -> Drawn:
    """Renders a prior's scenes. `moves` are on the ground, in CLEVR's units."""
    images = [rendered(renderer, scene, size) for scene in progress_bar(scenes, "render", "scene")]
    edited = []
    outlines = []
    for i, (scene, move) in enumerate(zip(scenes, moves.tolist(), strict=False)):
        if not scene.objects:  # there is nothing to move, so this edit counts for nothing
            edited.append(images[i])
            outlines.append(torch.zeros(size, dtype=torch.bool))
            continue
        index = i % len(scene.objects)
        edited.append(rendered(renderer, scene.move(index, *move), size))
        outlines.append(box_outlines(scene, index, move, size))
    return Drawn(_stacked(images), _stacked(edited), _stacked(outlines))


def from_gan(gan: SceneGan[Any], latents: Latents, moves: Tensor) -> Drawn:
    """Renders a GAN's scenes. `moves` are in the units of its positions."""
    edited = []
    outlines = []
    for i, move in enumerate(moves):
        scene = Latents(*(field[i : i + 1] for field in latents))
        slot = i % int(scene.present.sum())
        moved = scene.moved(slot, move)
        edited.append(gan.render(moved)[0])
        outlines.append(gan.outlines(scene)[0, slot] | gan.outlines(moved)[0, slot])
    return Drawn(gan.render(latents).cpu(), _stacked(edited), _stacked(outlines))


def _stacked(tensors: list[Tensor]) -> Tensor:
    """The tensors as one on the CPU, which is empty if there are none."""
    return torch.stack(tensors).cpu() if tensors else torch.empty(0)
