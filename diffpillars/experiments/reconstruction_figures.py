"""Figures 1 to 6 and 8 of DiffusionPillars' supplement, each with a row for every given scene."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from diffpillars.datasets.base import DetectionDataset
from diffpillars.editing import populate, scatter
from diffpillars.images import Size, resize
from diffpillars.structures import Camera, Sample, Scene
from diffpillars.viz.boxes import WHITE
from diffpillars.viz.drawing import draw_boxes, painted, palette, rendered, show
from diffpillars.viz.sheets import contact_sheet

CELL_WIDTH = 192  # in pixels
CELL_INCHES = 2.0
PILLAR_OPACITY = 0.55
MIN_PILLAR_COLOR = 0.15  # above the ringing that resizing leaves, and below the least score
MOVE_DISTANCE = 2.0  # the longest of an object's random offsets
VIEWS = (-30, 0), (30, 0), (-90, 10), (150, 20)  # the camera's orbit and rise, in degrees
COUNTS = 1, 2, 4, 8, 12  # training scenes have 3 to 10 objects
SEEDS = 4


class Reconstruction(NamedTuple):
    title: str
    sample: Sample
    maps: Any  # what `sample_layout` returned
    scene: Scene


@dataclass(frozen=True)
class Reconstructor:
    """A `LayoutSampler` and its sampling options. Its pictures fit a sheet's cell."""

    model: Any
    sampling: Mapping[str, Any]

    @property
    def seed(self) -> int:
        return self.sampling["seed"]

    def reconstruct(self, dataset: DetectionDataset, index: int) -> Reconstruction:
        sample = dataset[index]
        inputs = self.model.inputs([sample.image], [sample.camera])
        maps = self.model.sample_layout(*inputs, **self.sampling)
        (found,) = self.model.decode(maps, [sample.camera])
        return Reconstruction(f"Scene {index}", sample, maps, found.scene)

    def render(self, scene: Scene, camera: Camera | None = None, later_seed: int = 0) -> Tensor:
        sampling = {**self.sampling, "seed": self.seed + later_seed}
        return as_cell(self.model.render(scene, camera, **sampling))

    def classes(self, scores: Tensor) -> Tensor:
        """A map whose first channels are the classes' scores, in their colours."""
        return painted(scores[: len(self.model.classes)].clamp(0, 1), self.model.classes)


def as_cell(image: Tensor, size: Size | None = None) -> Tensor:
    """The image at a cell's width, in the proportions of `size`, or else in its own."""
    size = size or Size.of(image)
    return resize(image.float().cpu(), size.scaled(CELL_WIDTH / size.width))


def plan_cell(plan: Tensor, like: Tensor) -> Tensor:
    """A bird's-eye map ``[3, Y, X]`` with y upwards, in a white cell of the size of `like`."""
    height, width = like.shape[1:]
    side = min(height, width)
    square = F.interpolate(plan.flip(1)[None], (side, side))[0]
    left = (width - side) // 2
    return F.pad(square, (left, width - side - left, 0, height - side), value=1)


def sheet(rows: Sequence[tuple[str, Sequence[Tensor]]], columns: Sequence[str]) -> Tensor:
    stacked = [(title, torch.stack([*cells])) for title, cells in rows]
    return contact_sheet(stacked, columns, CELL_INCHES)


def stages_figure(reconstructor: Reconstructor, scenes: Sequence[Reconstruction]) -> Tensor:
    """Figures 1, 2 and 6: the layout, the pillars that are read off it, and their render."""
    rows = []
    for title, sample, maps, scene in scenes:
        render = reconstructor.render(scene)
        pillars = as_cell(
            reconstructor.classes(reconstructor.model.pillars(scene)), sample.camera.size
        )
        opacity = PILLAR_OPACITY * (pillars.amax(dim=0) > MIN_PILLAR_COLOR)
        cells = [
            as_cell(sample.image),
            plan_cell(reconstructor.classes(maps.layout[0]), render),
            plan_cell(_principal_colors(maps.appearance[0]), render),
            render.lerp(pillars, opacity),
            render,
        ]
        rows.append((title, cells))
    return sheet(rows, ["Input", "Layout's classes", "Its appearance", "Pillars", "Render"])


def _principal_colors(features: Tensor) -> Tensor:
    """A map ``[C, Y, X]`` as the colours of its first three principal components."""
    cells = features.float().cpu().flatten(1)
    centered = F.pad(cells - cells.mean(dim=1, keepdim=True), (0, 0, 0, 2))  # C may be under 3
    _, sizes, components = torch.linalg.svd(centered, full_matrices=False)
    colors = sizes[:3, None] * components[:3]
    colors = colors / colors.abs().max().clamp(min=1e-9)
    return (0.5 + colors / 2).unflatten(1, features.shape[1:])


def boxes_figure(reconstructor: Reconstructor, scenes: Sequence[Reconstruction]) -> Tensor:
    """Figure 3: the found boxes over their images, and the true ones dotted in white."""
    count = len(scenes)
    columns = min(count, 2)
    rows = math.ceil(count / columns)
    height, width = scenes[0].sample.camera.size
    inches = 5 * columns, (5 * height / width + 0.4) * rows
    figure = Figure(inches, dpi=100, layout="constrained")
    for place, (title, sample, _, scene) in enumerate(scenes, start=1):
        axes = figure.add_subplot(rows, columns, place)
        truth = sample.scene
        show(axes, sample.image, f"{title}: {len(scene.objects)} boxes")
        draw_boxes(axes, truth, dict.fromkeys(truth.labels, WHITE), style=":")
        draw_boxes(axes, scene, palette(reconstructor.model.classes))
    return rendered(figure)


def translation_figure(reconstructor: Reconstructor, scenes: Sequence[Reconstruction]) -> Tensor:
    """Figure 4: random offsets for the largest object, and then twice for all objects."""
    rows = []
    for title, sample, _, scene in scenes:
        volumes = scene.boxes[:, 3:6].prod(dim=1)
        largest = volumes.argsort(descending=True)[:1].tolist()
        edited = [
            scene,
            scatter(scene, MOVE_DISTANCE, largest, seed=reconstructor.seed),
            scatter(scene, MOVE_DISTANCE, seed=reconstructor.seed + 1),
            scatter(scene, MOVE_DISTANCE, seed=reconstructor.seed + 2),
        ]
        rows.append((title, [as_cell(sample.image), *map(reconstructor.render, edited)]))
    return sheet(rows, ["Input", "Render", "Largest moved", "All moved", "All moved"])


def views_figure(reconstructor: Reconstructor, scenes: Sequence[Reconstruction]) -> Tensor:
    """Figure 5: each scene from its own camera and from four others."""
    rows = []
    for title, sample, _, scene in scenes:
        views = [reconstructor.render(scene, scene.camera.orbit(*view)) for view in VIEWS]
        rows.append((title, [as_cell(sample.image), reconstructor.render(scene), *views]))
    titles = [f"{orbit}° round, {rise}° up" for orbit, rise in VIEWS]
    return sheet(rows, ["Input", "Render", *titles])


def composition_figure(reconstructor: Reconstructor, scenes: Sequence[Reconstruction]) -> Tensor:
    """Figure 8: each scene loses objects, or gains those of the other scenes."""
    rows = []
    for row, (title, sample, _, scene) in enumerate(scenes):
        donors = [other.scene for other in scenes if other.scene is not scene]
        full = scene
        if any(each.objects for each in donors or [scene]):
            full = populate(scene, COUNTS[-1], donors, seed=reconstructor.seed + row)
        renders = [
            reconstructor.render(populate(full, min(count, len(full.objects)))) for count in COUNTS
        ]
        rows.append((title, [as_cell(sample.image), *renders]))
    return sheet(rows, ["Input", *(f"Objects: {count}" for count in COUNTS)])


def seeds_figure(reconstructor: Reconstructor, scenes: Sequence[Reconstruction]) -> Tensor:
    """Each scene's renders with several seeds."""
    rows = []
    for title, sample, _, scene in scenes:
        renders = [reconstructor.render(scene, later_seed=i) for i in range(SEEDS)]
        rows.append((title, [as_cell(sample.image), *renders]))
    return sheet(rows, ["Input", *(f"Seed {reconstructor.seed + i}" for i in range(SEEDS))])


FIGURES = {
    "figure-3.jpg": boxes_figure,
    "figure-4.jpg": translation_figure,
    "figure-5.jpg": views_figure,
    "figure-6.jpg": stages_figure,
    "figure-8.jpg": composition_figure,
    "seeds.jpg": seeds_figure,
}
