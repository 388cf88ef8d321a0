"""Figures 7 and 9 of DiffusionPillars' supplement, and a sheet of each generator's samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from diffpillars.experiments.scene_sources import Drawn
from diffpillars.models.gans.base import SceneGan

COLUMNS = 6
INVERTED = 4  # the columns of Figure 7
ROWS = 3
COUNTS = 2, 4, 6, 8, 10, 12  # of the objects in each column of Figure 9
GRID = torch.cartesian_prod(torch.linspace(-2.2, 2.2, 3), torch.linspace(-2.7, 2.7, 4))


def samples_figure(drawn: Mapping[str, Drawn]) -> Tensor:
    """Each generator's first samples, and the first two again with an object moved."""
    rows = []
    for name, (images, edited, _) in drawn.items():
        rows.append((name, torch.cat([images[:COLUMNS], edited[:2]])))
    return _sheet(rows, [*(f"Sample {i + 1}" for i in range(COLUMNS)), "1, moved", "2, moved"])


def inversion_figure(gan: Any, real: Tensor, counts: Sequence[int], seed: int) -> Tensor:
    """Figure 7: BlobGAN's samples and real images, with their inversions, and two edits."""
    from matplotlib import colormaps  # slow to import

    colors = torch.tensor([colormaps["tab10"](i % 10)[:3] for i in range(gan.config.slots)])
    blobs = gan.sample(seed, len(real))
    images = gan.render(blobs)
    found = gan.invert(images, blobs.present.sum(dim=1).tolist())
    of_real = gan.invert(real, counts)
    return _sheet(
        [
            ("Sample", images),
            ("Its blobs", gan.layout_picture(blobs, colors)),
            ("Blobs found", gan.layout_picture(found, colors)),
            ("Their image", gan.render(found)),
            ("Blue moved", gan.render(blobs.moved(0, (0.2, 0.0)))),
            ("Blue removed", gan.render(blobs.removed(0))),
            ("Traced image", real),
            ("Blobs found", gan.layout_picture(of_real, colors)),
            ("Their image", gan.render(of_real)),
        ]
    )


def field_composition_figure(gan: SceneGan[Any], seed: int) -> Tensor:
    """Figure 9: GIRAFFE's objects, added two by two on a grid of 3 × 4."""
    scenes = gan.sample(seed, ROWS)
    scenes = scenes._replace(present=torch.zeros_like(scenes.present))
    images = []
    for count, place in enumerate(GRID.to(gan.device), 1):
        scenes = scenes.added(gan.sample(seed + count, ROWS), 0)
        scenes = scenes.moved(-1, place - scenes.positions[:, -1])
        if count in COUNTS:
            images.append(gan.render(scenes))
    rows = [(f"Scene {i}", row) for i, row in enumerate(torch.stack(images, dim=1), 1)]
    return _sheet(rows, [f"{count} objects" for count in COUNTS])


def _sheet(rows: Sequence[tuple[str, Tensor]], columns: Sequence[str] = ()) -> Tensor:
    from diffpillars.viz.sheets import contact_sheet  # matplotlib is slow to import

    return contact_sheet(rows, columns)
