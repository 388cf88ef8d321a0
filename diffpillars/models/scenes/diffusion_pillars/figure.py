"""One figure that follows an image through the whole model."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from torch import Tensor

from diffpillars.structures import Sample, Scene
from diffpillars.viz.drawing import draw_boxes, legend, painted, palette, rendered, show
from dp_kernels.convert import to_corners

ORBIT_DEGREES = 30
MOVE_DISTANCE = 1.5


def pipeline_figure(model: Any, sample: Sample, sampling: dict[str, Any]) -> Tensor:
    """The figure of a `DiffusionPillars` as an image. `sampling` holds its methods' keywords."""
    image = sample.image
    camera = sample.camera
    maps = model.sample_layout(*model.inputs([image], [camera]), **sampling)
    scene = model.predict_images([image], [camera], **sampling)[0].scene
    by_label = palette(model.classes)

    figure = Figure(figsize=(16, 6.2), dpi=100, layout="constrained")
    top, bottom = figure.subplots(2, 4)
    show(top[0], image, "Input")
    show(top[1], image, f"{len(scene.objects)} boxes")
    draw_boxes(top[1], scene, by_label)

    x0, y0, _ = model.layout.grid.lower
    x1, y1, _ = model.layout.grid.upper
    scores = painted(model.layout.class_scores(maps.layout)[0], model.classes)
    show(top[2], scores, "Bird's-eye map", origin="lower", extent=(x0, x1, y0, y1))
    for corners in to_corners(scene.boxes).numpy():
        top[2].add_patch(Polygon(corners[:4, :2], fill=False, edgecolor="white", linewidth=0.8))
    show(top[3], painted(model.pillars(scene)[: len(by_label)], model.classes), "Pillars")

    orbited = camera.orbit(ORBIT_DEGREES)
    show(bottom[0], model.render(scene, **sampling), "Reconstruction")
    show(bottom[1], model.render(_with_one_moved(scene), **sampling), "One object moved")
    show(bottom[2], model.render(scene, orbited, **sampling), f"New view, {ORBIT_DEGREES}° round")
    bottom[3].legend(handles=legend(by_label), loc="center", frameon=False, fontsize="x-large")
    bottom[3].set_axis_off()
    return rendered(figure)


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
