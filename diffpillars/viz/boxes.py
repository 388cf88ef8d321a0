"""Boxes in their image and from above, and BCA's scores between them."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from numpy.typing import NDArray
from torch import Tensor

from diffpillars.structures import Sample, Scene, geometry
from diffpillars.viz.drawing import (
    Colors,
    draw_boxes,
    label_places,
    legend,
    palette,
    rendered,
    show,
)
from dp_kernels.convert import to_corners

MAX_RELATIONS = 20
WHITE = 1.0, 1.0, 1.0


def boxes_figure(
    sample: Sample, scene: Scene, classes: tuple[str, ...], relations: Tensor | None = None
) -> Tensor:
    """An image of the scene's boxes. True boxes are dashed, and `relations` adds a second row."""
    image = sample.image
    truth = sample.scene if sample.scene.objects else None
    colors = palette(classes)
    height, width = image.shape[1:]
    aspect = np.clip(height / width, 0.33, 0.7)
    rows = 1 if relations is None else 2
    figure = Figure(figsize=(16, rows * (11 * aspect + 0.8)), dpi=100, layout="constrained")
    panels = figure.subplots(rows, 2, width_ratios=(11, 5), squeeze=False)
    suffix = ", with the truth dashed" if truth else ""
    show(panels[0, 0], image, f"{len(scene.objects)} boxes and their scores{suffix}")
    if truth:
        draw_boxes(panels[0, 0], truth, dict.fromkeys(truth.labels, WHITE), style="--")
    draw_boxes(panels[0, 0], scene, colors)
    for item, place in label_places(scene, scene.camera):
        tag = {"facecolor": colors[item.label], "pad": 1, "linewidth": 0}
        panels[0, 0].annotate(
            f"{item.score:.2f}", place, color="white", ha="center", va="bottom", bbox=tag
        )
    _from_above(panels[0, 1], scene, truth, colors)
    panels[0, 1].set_title(f"From above{suffix}", fontsize="x-large")
    panels[0, 0].legend(handles=legend(colors), loc="upper left", ncols=min(len(colors), 6))
    if relations is not None:
        count = min(len(scene.objects), MAX_RELATIONS)
        scores = relations.cpu()[:count, :count]
        _relations(panels[1, 0], panels[1, 1], image, scene, scores)
    return rendered(figure)


def _from_above(axes: Axes, scene: Scene, truth: Scene | None, colors: Colors) -> None:
    """Draws the boxes from above, with the camera at the bottom. A tick marks each front."""
    camera = scene.camera
    right = np.array(camera.rotation[0][:2])
    basis = np.array([right, [-right[1], right[0]]]).T / max(np.linalg.norm(right), 1e-9)

    def footprints(boxes: Tensor) -> NDArray[np.float64]:
        """Each box's four corners ``[N, 4, 2]``, to the right of the camera and ahead of it."""
        return (to_corners(boxes)[:, :4, :2].numpy() - camera.position[:2]) @ basis

    if truth is not None:
        for corners in footprints(truth.boxes):
            axes.add_patch(Polygon(corners, fill=False, edgecolor="0.3", linestyle="--"))
    for corners, label in zip(footprints(scene.boxes), scene.labels, strict=True):
        axes.add_patch(Polygon(corners, fill=False, edgecolor=colors[label], linestyle="-"))
        center = corners.mean(0)
        front = corners[[0, 3]].mean(0)
        axes.plot([center[0], front[0]], [center[1], front[1]], color=colors[label], lw=1)
    axes.plot(0, 0, "k^")
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xlabel="right of the camera", ylabel="ahead")


def _relations(seen: Axes, table: Axes, image: Tensor, scene: Scene, scores: Tensor) -> None:
    """Draws BCA's scores: those of object 0 over the image, and all of them as a matrix."""
    show(seen, image, "Where object 0 attends")
    table.set_title("BCA's relation scores", fontsize="x-large")
    if not len(scores):
        table.set_axis_off()
        return
    centers = geometry.project_points(scene.boxes[None, :, :3], scene.camera.projection()[None])[0]
    centers = (centers[:, :2] / centers[:, 2:].clamp(min=geometry.NEAR))[: len(scores)]
    shares = (scores[0] / scores[0].max().clamp(min=1e-9)).tolist()
    for i, (center, share) in enumerate(zip(centers, shares, strict=True)):
        seen.plot(
            *torch.stack([centers[0], center]).T, color="yellow", lw=0.5 + 4 * share, alpha=0.7
        )
        box = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
        seen.annotate(str(i), center.tolist(), color="white", ha="center", va="center", bbox=box)
    table.get_figure().colorbar(table.imshow(scores.numpy(), vmin=0), ax=table)  # type: ignore[union-attr]
    ticks = range(len(scores))
    table.set(xticks=ticks, yticks=ticks, xlabel="attended to", ylabel="attending")
