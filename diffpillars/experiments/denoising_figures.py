"""A picture and an animation of DiffusionPillars' chains, from noise to a layout and an image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from diffpillars.datasets.base import DetectionDataset
from diffpillars.diffusion.denoiser import Denoiser, DenoiserOutput
from diffpillars.experiments.reconstruction_figures import Reconstructor, as_cell, plan_cell, sheet
from diffpillars.images import Size

COLUMNS = 6
MIN_STRIDE = 50  # the timesteps between two recorded steps, other than the last
LAST_FRAMES = 4  # the animation rests on its end for this many more


class Step(NamedTuple):
    """A sampling step: its timestep, and pictures of the noisy state and of the clean estimate."""

    t: int
    noisy: Tensor
    estimate: Tensor


@contextmanager
def recorded(denoiser: Denoiser, draw: Callable[[Tensor], Tensor]) -> Iterator[list[Step]]:
    """Yields a list that gains the first sample's `Step`s as the denoiser is called."""
    steps: list[Step] = []

    def record(_: Denoiser, inputs: tuple[Tensor, ...], estimate: DenoiserOutput) -> None:
        x_t, t = inputs[:2]
        if len(steps) > 1 and steps[-2].t - steps[-1].t < MIN_STRIDE:
            steps.pop()
        steps.append(Step(int(t[0]), draw(x_t[0]), draw(estimate.clean[0])))

    with denoiser.register_forward_hook(record):
        yield steps


def denoising_figures(
    reconstructor: Reconstructor, dataset: DetectionDataset, index: int
) -> tuple[Tensor, list[Tensor]]:
    """A sheet of one scene's sampling steps, and an animation's frames."""
    image = as_cell(dataset[index].image)

    def draw_layout(layout: Tensor) -> Tensor:
        return plan_cell(reconstructor.classes(layout), image)

    def draw_image(pixels: Tensor) -> Tensor:
        return as_cell((pixels + 1) / 2, Size.of(image))

    with recorded(reconstructor.model.detector, draw_layout) as layouts:
        scene = reconstructor.reconstruct(dataset, index).scene
    with recorded(reconstructor.model.renderer, draw_image) as images:
        reconstructor.render(scene)
    return _still(layouts, images), _frames(image, layouts, images)


def _still(layouts: Sequence[Step], images: Sequence[Step]) -> Tensor:
    sheets = []
    for name, chain in (("layout", layouts), ("image", images)):
        steps = _evenly(chain, COLUMNS)
        rows = [
            (f"Noisy {name}", [step.noisy for step in steps]),
            ("Estimate", [step.estimate for step in steps]),
        ]
        sheets.append(sheet(rows, [f"t = {step.t}" for step in steps]))
    return torch.cat(sheets, dim=1)


def _frames(image: Tensor, layouts: Sequence[Step], images: Sequence[Step]) -> list[Tensor]:
    """The layout's chain while the image waits, and then the image's."""
    blank = torch.ones_like(image)
    frames = []
    for step in layouts:
        titles = ["Input", f"Layout at t = {step.t}", "Estimate", "", ""]
        frames.append(sheet([("", [image, step.noisy, step.estimate, blank, blank])], titles))
    layout = layouts[-1]
    for step in images:
        titles = [
            "Input",
            f"Layout at t = {layout.t}",
            "Estimate",
            f"Image at t = {step.t}",
            "Estimate",
        ]
        cells = [image, layout.noisy, layout.estimate, step.noisy, step.estimate]
        frames.append(sheet([("", cells)], titles))
    return frames + LAST_FRAMES * frames[-1:]


def _evenly(chain: Sequence[Step], count: int) -> list[Step]:
    """`count` steps from the first to the last. A shorter chain repeats some."""
    return [chain[round(place)] for place in torch.linspace(0, len(chain) - 1, count).tolist()]
