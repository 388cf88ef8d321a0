"""What the figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import einsum, rearrange
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from diffpillars.structures import Camera, Scene, SceneObject, geometry

HUES = 0, 2, 1, 3, 4, 5, 6, 7, 8  # red, green and blue come first, as in DiffusionPillars' figures

Colors = dict[str, tuple[float, float, float]]


def palette(classes: Sequence[str]) -> Colors:
    """A colour for each class."""
    return {name: colormaps["Set1"](HUES[i % len(HUES)])[:3] for i, name in enumerate(classes)}


def painted(scores: Tensor, classes: Sequence[str]) -> Tensor:
    """A map of the classes' scores ``[classes, H, W]`` as an image in their colours."""
    colors = torch.tensor(list(palette(classes).values()), dtype=torch.float32)
    return einsum(scores.float().cpu(), colors, "k h w, k c -> c h w")


def legend(colors: Colors) -> list[Patch]:
    """A legend's entry for each class. A $ in a name is escaped, so it starts no formula."""
    return [Patch(color=color, label=name.replace("$", r"\$")) for name, color in colors.items()]


def show(axes: Axes, image: Tensor, title: str, **placement: Any) -> None:
    """Shows an image ``[3, H, W]`` under a title, with no axes."""
    axes.imshow(rearrange(image.cpu().clamp(0, 1), "c h w -> h w c").numpy(), **placement)
    axes.set_title(title, fontsize="x-large")
    axes.set_autoscale_on(False)
    axes.set_axis_off()


def draw_boxes(axes: Axes, scene: Scene, colors: Colors, style: str = "-") -> None:
    """Draws the visible edges of the scene's boxes over its image."""
    edges, is_seen = geometry.visible_edges(scene.boxes[None], scene.camera.projection()[None])
    for lines, seen, label in zip(edges[0], is_seen[0], scene.labels, strict=True):
        segments = lines[seen].tolist()
        axes.add_collection(LineCollection(segments, colors=[colors[label]], lw=1.3, ls=style))


def label_places(scene: Scene, camera: Camera) -> list[tuple[SceneObject, tuple[float, float]]]:
    """Each object in view, with the pixel of its highest corner. The first object comes last."""
    boxes = scene.boxes[None]
    projection = camera.projection()[None]
    outlines = geometry.project_boxes(boxes, projection, camera.size)[0].tolist()
    edges, is_seen = geometry.visible_edges(boxes, projection)
    places = []
    for i, (left, top, right, bottom) in enumerate(outlines):
        if right > left and bottom > top:
            corners = edges[0, i, is_seen[0, i]].flatten(0, 1)
            across = float(corners[corners[:, 1].argmin(), 0].clamp(left, right))
            places.append((scene.objects[i], (across, max(top, camera.height / 25))))
    return places[::-1]


def rendered(figure: Figure) -> Tensor:
    """The figure as an image ``[3, H, W]``."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3])
    return rearrange(pixels, "h w c -> c h w") / 255
