"""A grid of small pictures with labelled rows and columns."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from diffpillars.viz.drawing import rendered, show

CELL_INCHES = 1.5
LABEL_INCHES = 1.3
TITLE_INCHES = 0.3


def contact_sheet(
    rows: Sequence[tuple[str, Tensor]],
    columns: Sequence[str] = (),
    cell_inches: float = CELL_INCHES,
) -> Tensor:
    """A grid of unsmoothed pictures. Each row is a label and N pictures ``[N, 3, H, W]``."""
    count, _, height, width = rows[0][1].shape
    figure_width = cell_inches * count + LABEL_INCHES
    figure_height = cell_inches * height / width * len(rows)
    if columns:
        figure_height += TITLE_INCHES
    figure = Figure((figure_width, figure_height), dpi=100, layout="constrained")
    grid = figure.subplots(len(rows), count, squeeze=False)
    for (label, pictures), cells in zip(rows, grid, strict=True):
        for axes, picture in zip(cells, torch.unbind(pictures.detach()), strict=True):
            show(axes, picture, "", interpolation="nearest")
        cells[0].text(-0.05, 0.5, label, ha="right", va="center", transform=cells[0].transAxes)
    for axes, title in zip(grid[0], columns, strict=False):
        axes.set_title(title, fontsize="medium")
    return rendered(figure)
