"""Moves a camera so that a render of a CLEVR scene lies on the picture: direct image alignment."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.datasets.clevr.records import ObjectRecord
from diffpillars.datasets.clevr.tracing import TraceInput, trace
from diffpillars.models.scenes.diffusion_pillars.pictures.crops import lie_inside, size_gaps
from diffpillars.structures import Camera, Scene, Size
from diffpillars.structures.geometry import rays_through

STEP = 1e-3  # of the finite differences
# These were chosen on generated validation scenes. The sizes' errors are shares of the sizes.
PIXEL_ERROR = 0.05
OUTLIER = 0.03
USUAL_SIZE_ERROR = 0.001
OTHER_SIZE_ERROR = 0.1


def aligned(
    unknowns: np.ndarray,
    camera_at: Callable[[np.ndarray], Camera],
    scene: Scene,
    given: Tensor,
    drawn: Tensor,
    size_margin: float,
) -> np.ndarray:
    """The `unknowns` after a Gauss-Newton step over them and each object's place and size.

    Args:
        unknowns: The camera's, whose prior is the standard normal distribution.
        camera_at: Gives the camera for such unknowns.
        scene: The objects that were found under ``camera_at(unknowns)``.
        given: The picture, at the size at which it is compared.
        drawn: The objects' render, at that size.
        size_margin: An object within this share of one of CLEVR's sizes is taken to have it.
    """
    size = Size.of(drawn)
    camera = scene.camera.with_size(size)
    boxes = scene.boxes.double()
    (rows, columns), owners, points = _object_pixels(scene, camera)

    # How each of those pixels moves with the camera's unknowns, and its object's x, y and size.
    cameras = (camera_at(unknowns + STEP * way) for way in np.eye(len(unknowns)))
    moved = [each.with_size(size).project(points) for each in cameras]
    growth = points - boxes[owners, :3] * torch.tensor([1, 1, 0])
    moved += [camera.project(points + STEP * way) for way in (*torch.eye(3)[:2], growth)]
    du, dv = ((torch.stack(moved) - camera.project(points)) / STEP).permute(2, 1, 0)[:2]
    down, across = torch.gradient((drawn + given) / 2, dim=(1, 2))
    down = down[:, rows, columns, None]
    across = across[:, rows, columns, None]
    slopes = -(du * across + dv * down)  # [3, pixels, unknowns]
    own = slopes[..., -3:, None] * F.one_hot(owners, len(boxes))[:, None]
    slopes = torch.cat([slopes[..., :-3], own.flatten(2)], dim=-1).flatten(0, 1)
    errors = (given - drawn)[:, rows, columns].flatten().double()

    size_means, size_stds = _size_prior(scene, size_margin)
    means = torch.cat([-torch.from_numpy(unknowns), torch.zeros(2 * len(boxes)), size_means])
    stds = torch.cat([torch.ones(len(unknowns) + 2 * len(boxes)), size_stds])
    step = robust_step(slopes, errors, means, stds, PIXEL_ERROR, OUTLIER)
    return unknowns + step[: len(unknowns)].numpy()


def robust_step(
    slopes: Tensor, errors: Tensor, means: Tensor, stds: Tensor, noise: float, outlier: float
) -> Tensor:
    """Solves ``slopes @ step = errors`` under a Gaussian prior of these `means` and `stds`.

    The errors have a standard deviation of `noise`, and any that stay above `outlier` count little.
    """
    precisions = stds**-2
    step = torch.zeros_like(means)
    for _ in range(4):
        weighted = slopes.T / (1 + ((errors - slopes @ step) / outlier) ** 2) / noise**2
        normal = weighted @ slopes + precisions.diag()
        step = torch.linalg.solve(normal, weighted @ errors + precisions * means)
    return step


def gray_solids(labels: Sequence[str], boxes: Tensor) -> list[ObjectRecord]:
    """Found objects as the tracer takes them, in grey rubber and standing on the ground."""
    return [
        ObjectRecord(label, "", "rubber", "gray", (x, y, height / 2), yaw)  # type: ignore[arg-type]
        for label, (x, y, _, _, _, height, yaw) in zip(labels, boxes.tolist(), strict=True)
    ]


def _size_prior(scene: Scene, margin: float) -> tuple[Tensor, Tensor]:
    """The mean and deviation of each object's growth."""
    gaps = size_gaps(scene.boxes.double())
    is_usual = (gaps.abs() < margin) & lie_inside(scene)
    return gaps.where(is_usual, 0), torch.where(is_usual, USUAL_SIZE_ERROR, OTHER_SIZE_ERROR)


def _object_pixels(scene: Scene, camera: Camera) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """The pixels on or beside an object, the index of the nearest such object, and its points."""
    records = gray_solids(scene.labels, scene.boxes)
    _, depth, mask = trace([TraceInput(records, camera)], samples=0)
    nearness, sources = F.max_pool2d((1 / depth).where(mask >= 0, 0), 3, 1, 1, return_indices=True)
    pixels = nearness[0].nonzero(as_tuple=True)
    nearest = sources[0][pixels]
    owners = mask.flatten()[nearest]
    beside = depth.flatten()[nearest]
    depths = depth[0][pixels].where(mask[0][pixels] == owners, beside)
    places = torch.stack(pixels[::-1], dim=1)[None].double()
    eye, rays = rays_through(places, camera.projection()[None])
    return pixels, owners, (eye + rays * depths[:, None])[0]
