"""One figure that follows an image through the whole model."""

import math
from typing import Any

import numpy as np
import torch
from einops import einsum, rearrange
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Polygon
from torch import Tensor

from diffpillars.geometry import Camera, Scene
from diffpillars.models.diffusion_pillars import DiffusionPillars
from dp_kernels.convert import to_corners

# Red, green and blue for the first three classes, as in the paper.
PALETTE = torch.tensor([colormaps["Set1"](i)[:3] for i in (0, 2, 1, 3, 4, 5, 6, 7, 8)]).float()
EDGES = [(i + top, (i + 1) % 4 + top) for i in range(4) for top in (0, 4)]
EDGES += [(i, i + 4) for i in range(4)]
ORBIT_DEGREES = 30
MOVE_DISTANCE = 1.5


def pipeline_figure(
    model: DiffusionPillars, image: Tensor, camera: Camera, **sampling: Any
) -> tuple[Tensor, Scene]:
    """The figure as an image, and the scene that it shows."""
    maps = model.sample_layout([image], [camera], **sampling)
    (scene,) = model.decode(maps, [camera])
    colors = PALETTE[torch.arange(len(model.classes)) % len(PALETTE)]
    by_label = dict(zip(model.classes, colors.tolist(), strict=True))

    def painted(scores: Tensor) -> Tensor:
        return einsum(scores.cpu(), colors, "k h w, k c -> c h w")

    figure = Figure(figsize=(16, 6.2), dpi=100, layout="constrained")
    top, bottom = figure.subplots(2, 4)
    _show(top[0], image, "Input")
    _show(top[1], image, f"{len(scene.objects)} boxes")
    _draw_boxes(top[1], scene, by_label)

    (x0, y0, _), (x1, y1, _) = model.layout.grid.lower, model.layout.grid.upper
    scores = painted(model.layout.class_scores(maps.clean)[0])
    _show(top[2], scores, "Bird's-eye map", origin="lower", extent=(x0, x1, y0, y1))
    for corners in to_corners(scene.boxes).numpy():
        top[2].add_patch(Polygon(corners[:4, :2], fill=False, edgecolor="white", linewidth=0.8))
    _show(top[3], painted(model.pillars(scene)[: len(colors)]), "Pillars")

    orbited = camera.orbit(ORBIT_DEGREES)
    _show(bottom[0], model.render(scene, **sampling), "Reconstruction")
    _show(bottom[1], model.render(_with_one_moved(scene), **sampling), "One object moved")
    _show(bottom[2], model.render(scene, orbited, **sampling), f"New view, {ORBIT_DEGREES}° round")
    handles = [Patch(color=color, label=label) for label, color in by_label.items()]
    bottom[3].legend(handles=handles, loc="center", frameon=False, fontsize="x-large")
    bottom[3].set_axis_off()

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3])
    return rearrange(pixels, "h w c -> c h w") / 255, scene


def _show(axes: Axes, image: Tensor, title: str, **placement: Any) -> None:
    axes.imshow(rearrange(image.cpu().clamp(0, 1), "c h w -> h w c").numpy(), **placement)
    axes.set_title(title, fontsize="x-large")
    axes.set_autoscale_on(False)
    axes.set_axis_off()


def _draw_boxes(axes: Axes, scene: Scene, colors: dict[str, Any]) -> None:
    corners = scene.camera.project(to_corners(scene.boxes)).numpy()
    for points, label in zip(corners, scene.labels, strict=True):
        lines = [points[edge, :2] for edge in EDGES if (points[edge, 2] > 0).all()]
        axes.add_collection(LineCollection(lines, colors=[colors[label]], linewidths=1.3))


def _with_one_moved(scene: Scene) -> Scene:
    """Moves the largest object in whichever of twelve directions leaves it most room."""
    if not scene.objects:
        return scene
    index = int(scene.boxes[:, 3:6].prod(dim=1).argmax())
    others = scene.remove(index).objects

    def room(moved: Scene) -> float:
        center = moved.objects[index].box[:2]
        gaps = [math.dist(center, other.box[:2]) for other in others]
        return min(gaps, default=0) - 2 * max(math.hypot(*center) - 3, 0)  # stay in view

    angles = [i * math.tau / 12 for i in range(12)]
    shifts = [(MOVE_DISTANCE * math.cos(a), MOVE_DISTANCE * math.sin(a)) for a in angles]
    return max((scene.move(index, *shift) for shift in shifts), key=room)
