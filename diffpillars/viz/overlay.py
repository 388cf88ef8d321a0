"""Boxes drawn straight onto a picture, which is quick enough for a video."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont

from diffpillars.structures import Scene, geometry
from diffpillars.viz.drawing import label_places, palette

MAX_OVERHANG = 30_000  # pixels. Pillow is slow on a line that ends much farther outside


def with_boxes(
    picture: Image.Image, scene: Scene, classes: Sequence[str], scores: bool = True
) -> Image.Image:
    """A copy of the picture with the scene's boxes, each under its class and perhaps its score."""
    picture = picture.copy()
    camera = scene.camera.resized(*picture.size)
    colors = palette([*dict.fromkeys([*classes, *scene.labels])])
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(max(picture.width / 90, 10))
    width = max(round(picture.width / 600), 1)
    edges, is_seen = geometry.visible_edges(scene.boxes[None], camera.projection()[None])
    starts, stops = edges[0].unbind(-2)
    edges = torch.stack([_drawn_in(starts, stops), _drawn_in(stops, starts)], dim=-2)
    inks = {name: tuple(round(255 * x) for x in color) for name, color in colors.items()}
    for item, lines, seen in zip(scene.objects, edges, is_seen[0], strict=True):
        for line in lines[seen].flatten(1).tolist():
            pen.line(line, inks[item.label], width)
    for item, place in label_places(scene, camera):
        text = f"{item.label} {item.score:.2f}" if scores else item.label
        pen.rectangle(pen.textbbox(place, text, font, anchor="md"), inks[item.label])
        pen.text(place, text, "white", font, anchor="md")
    return picture


def _drawn_in(points: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """The ends of lines, each moved along its line until it is not far from the other end."""
    lengths = (points - others).norm(dim=-1, keepdim=True)
    is_outer = points.norm(dim=-1, keepdim=True) > others.norm(dim=-1, keepdim=True)
    nearer = others.lerp(points, (MAX_OVERHANG / lengths).clamp(max=1))
    return nearer.where(is_outer, points)
