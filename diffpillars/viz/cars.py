"""Figures of found cars: two methods side by side, and the attention between the cars."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle
from torch import Tensor

from diffpillars.images import resize
from diffpillars.structures import Instances, Prediction, Sample, meshes
from diffpillars.viz.drawing import rendered, show
from diffpillars.viz.meshes import MarkedCars, car_color, from_above, overlay

IMAGE_WIDTH = 640  # in pixels. Every image is brought to it before anything is drawn on it
FIGURE_INCHES = 15
TITLE_INCHES = 0.4
CAPTION_INCHES = 0.7
PLAN_MARGIN = 4  # around the cars' centres, in metres
RED = "#ff0000"


def comparison_figure(
    scenes: Sequence[tuple[str, Sample, Mapping[str, MarkedCars]]], caption: str, boxes: bool
) -> Tensor:
    """A row for each image: the input, two methods' cars in it, and the same from above.

    A scene is a name, a sample, and each method's cars by their title. With `boxes`, the image
    shows the cars' 2D boxes in place of their meshes.
    """
    image_inches = 0.27 * FIGURE_INCHES * _aspect(scenes[0][1])
    figure = _figure(len(scenes) * 2 * (image_inches + TITLE_INCHES), caption)
    grid = figure.add_gridspec(2 * len(scenes), 4, width_ratios=(27, 27, 23, 23))
    for row, (name, original, panels) in enumerate(scenes):
        sample = _scaled(original)
        band = slice(2 * row, 2 * row + 2)
        show(figure.add_subplot(grid[band, 0]), sample.image, name)
        poses = [cars.prediction.instances.poses for cars in panels.values()]
        centers = torch.cat([sample.instances.poses, *poses])[:, 3:]
        for column, (title, cars) in enumerate(panels.items()):
            in_image = figure.add_subplot(grid[2 * row + column, 1])
            found = cars.prediction.instances.resized(original.camera.size, sample.camera.size)
            if boxes:
                show(in_image, sample.image, title)
                for index, box in enumerate(found.boxes_2d):
                    _outline(in_image, box, car_color(index))
            else:
                show(in_image, overlay(sample, _all_drawn(cars)), title)
            for box in found.boxes_2d[cars.is_marked]:
                _oval(in_image, box[:2], box[2:])
            _plan(figure.add_subplot(grid[band, 2 + column]), title, sample, cars, centers)
    return rendered(figure)


def relations_figure(
    scenes: Sequence[tuple[str, Sample, Instances, Tensor]], caption: str
) -> Tensor:
    """A row for each image, with the attention of its nearest car and that of its farthest.

    A scene is a name, a sample, its N found cars, and the share ``[N, N]`` that i gives to j.
    """
    image_inches = FIGURE_INCHES / 2 * _aspect(scenes[0][1])
    figure = _figure(len(scenes) * (image_inches + TITLE_INCHES), caption)
    grid = figure.subplots(len(scenes), 2, squeeze=False)
    for (name, original, cars, relations), row in zip(scenes, grid, strict=True):
        sample = _scaled(original)
        boxes_2d = cars.resized(original.camera.size, sample.camera.size).boxes_2d
        by_depth = cars.poses[:, 5].argsort().tolist()
        for axes, which, rank in zip(row, ("nearest", "farthest"), (0, -1), strict=True):
            if not by_depth:
                show(axes, sample.image, f"{name}: no car was found")
                continue
            query = by_depth[rank]
            even = f"an even share is {1 / cars.count:.2f}"
            show(axes, sample.image, f"{name}: from the {which} car ({even})")
            _shares(axes, boxes_2d, relations[query], query)
    return rendered(figure)


def _shares(axes: Axes, boxes_2d: Tensor, shares: Tensor, query: int) -> None:
    """Labels each car with its share. From left to right, labels alternate above and below."""
    by_column = boxes_2d[:, ::2].mean(dim=1).argsort().tolist()
    for place, index in enumerate(by_column):
        box = boxes_2d[index]
        _outline(axes, box, RED if index == query else "white", 3 if index == query else 1)
        is_above = place % 2 == 0
        axes.annotate(
            f"{shares[index]:.2f}",
            (float(box[::2].mean()), float(box[1] if is_above else box[3])),
            xytext=(0, 14 if is_above else -14),
            textcoords="offset points",
            color=RED,
            fontsize="large",
            fontweight="bold",
            ha="center",
            va="center",
            bbox={"facecolor": "white", "pad": 1.5, "linewidth": 0},
            arrowprops={"arrowstyle": "-", "color": "white", "shrinkA": 0, "shrinkB": 0},
            in_layout=False,
        )


def _plan(axes: Axes, title: str, sample: Sample, cars: MarkedCars, centers: Tensor) -> None:
    """Shows the cars from above, in a square that holds all these `centers` ``[N, 3]``."""
    ground = centers[:, ::2] if len(centers) else torch.zeros(1, 2)
    low, high = ground.aminmax(dim=0)
    half_side = float((high - low).max()) / 2 + PLAN_MARGIN
    x, z = ((low + high) / 2).tolist()
    z = max(z, half_side)  # nothing is drawn behind the camera
    reach = max(2 * (abs(x) + half_side), z + half_side)
    picture = from_above(sample, _all_drawn(cars), reach)
    show(axes, picture, title, extent=(-reach / 2, reach / 2, 0, reach))
    found = cars.prediction.instances.select(cars.is_marked)
    for vertices in meshes.apply_poses(found.vertices, found.poses):
        _oval(axes, *vertices[:, ::2].aminmax(dim=0))
    missed = sample.instances.poses[cars.is_missed]
    axes.plot(missed[:, 3], missed[:, 5], "x", color=RED, markersize=9, markeredgewidth=2)
    axes.set(xlim=(x - half_side, x + half_side), ylim=(z - half_side, z + half_side))
    axes.set_axis_on()
    axes.set(xticks=[], yticks=[])


def _all_drawn(cars: MarkedCars) -> Prediction:
    """The cars with equal scores, so that `overlay` and `from_above` leave none out."""
    found = cars.prediction.instances
    return cars.prediction._replace(instances=replace(found, scores=torch.ones(found.count)))


def _oval(axes: Axes, low: Tensor, high: Tensor) -> None:
    """Draws a red oval through the corners of the rectangle from `low` to `high`."""
    x, y = ((low + high) / 2).tolist()
    width, height = (math.sqrt(2) * (high - low)).tolist()
    axes.add_patch(Ellipse((x, y), width, height, fill=False, edgecolor=RED, linewidth=2))


def _outline(
    axes: Axes, box: Tensor, color: str | tuple[float, float, float], linewidth: float = 2
) -> None:
    left, top, right, bottom = box.tolist()
    size = right - left, bottom - top
    axes.add_patch(Rectangle((left, top), *size, fill=False, edgecolor=color, linewidth=linewidth))


def _figure(height: float, caption: str) -> Figure:
    figure = Figure((FIGURE_INCHES, height + CAPTION_INCHES), dpi=100, layout="constrained")
    figure.supxlabel(caption, fontsize="medium", wrap=True)
    return figure


def _aspect(sample: Sample) -> float:
    return sample.camera.height / sample.camera.width


def _scaled(sample: Sample) -> Sample:
    """The sample with an image of `IMAGE_WIDTH`. Its true 2D boxes, which are not drawn, stay."""
    size = sample.camera.size.scaled(IMAGE_WIDTH / sample.camera.width)
    return replace(sample, image=resize(sample.image, size), camera=sample.camera.with_size(size))
