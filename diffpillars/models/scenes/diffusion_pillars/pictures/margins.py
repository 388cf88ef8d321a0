"""Finds a picture within its margins: a border, bars, a figure's axes or a screenshot's window.

CLEVR's floor is gently shaded, while a page is flat or has sharp marks. So the largest shaded
region lies within the picture, which reaches from there to the first straight edge on each side.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.scenes.diffusion_pillars.sizes import MAX_ASPECT

SEGMENTS = 16  # into which a line of pixels is averaged, which removes its noise
MIN_SIDE = 32  # in pixels, of a picture within margins
# These were chosen on generated validation scenes. They are differences of sRGB values.
LEAST_SHADING = 0.3 / 255  # between neighbouring cells
MOST_SHADING = 14 / 255
LEAST_EDGE = 5 / 255  # between neighbouring lines
FLAT = 1 / 255  # along most of a margin's line
INSET = 2  # the cells at the shaded region's rim, which may hold some of the margin
RINGING = 8  # the pixels over which JPEG spreads an edge


class Window(NamedTuple):
    """A part of an image, as `Camera.cropped` takes it."""

    left: int
    top: int
    width: int
    height: int

    def of(self, image: Tensor) -> Tensor:
        return image[:, self.top : self.top + self.height, self.left : self.left + self.width]


def picture_window(image: Tensor) -> Window:
    """The part of an image ``[3, H, W]`` that is not margin. That is all of a plain picture."""
    _, height, width = image.shape
    whole = Window(0, 0, width, height)
    if min(height, width) < MIN_SIDE:
        return whole
    region = _shaded_region(image)
    if region is None:
        return whole
    rows, columns = region
    left, right = _grown(columns, image[:, rows].mT)
    top, bottom = _grown(rows, image[:, :, left:right])
    left, right = _grown(columns, image[:, top:bottom].mT)  # as longer lines mislead less
    shorter, longer = sorted([right - left, bottom - top])
    if shorter < max(MIN_SIDE, longer / MAX_ASPECT):
        return whole
    return Window(left, top, right - left, bottom - top)


def _shaded_region(image: Tensor) -> tuple[slice, slice] | None:
    """The rows and the columns that the largest shaded region spans, without its rim."""
    from scipy import ndimage  # slow to import

    cell = round(math.sqrt(min(image.shape[1:]) / 20))  # 4 pixels for an official picture
    gray = F.avg_pool2d(image.detach()[1:2], cell)[0].cpu().numpy()
    change = ndimage.morphological_gradient(gray, size=3)
    regions, count = ndimage.label((change > LEAST_SHADING) & (change < MOST_SHADING))
    if not count:
        return None
    largest = np.bincount(regions.ravel())[1:].argmax()
    spans = ndimage.find_objects(regions)[largest]
    rows, columns = (slice(cell * (x.start + INSET), cell * (x.stop - INSET)) for x in spans)
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def _grown(rows: slice, strip: Tensor) -> tuple[int, int]:
    """The start and the stop of these rows of a strip, after they grow to the nearest edges."""
    above = strip[:, : rows.start + 1].flip(1)
    below = strip[:, rows.stop - 1 :]
    return rows.start - _rows_to_edge(above), rows.stop + _rows_to_edge(below)


def _rows_to_edge(strip: Tensor) -> int:
    """How many rows follow the first before a straight edge leads to a flat margin, if any."""
    lines = F.adaptive_avg_pool1d(strip.detach(), SEGMENTS).cpu().numpy()
    steps = np.quantile(np.abs(np.diff(lines, axis=1)).max(axis=0), 0.4, axis=1)
    spreads = np.abs(lines - np.median(lines, axis=2, keepdims=True)).max(axis=0)
    is_flat = np.quantile(spreads, 0.7, axis=1) < FLAT
    for edge in np.flatnonzero(steps > LEAST_EDGE):
        if is_flat[edge + 1 : edge + 1 + 2 * RINGING].any():
            near = steps[edge : edge + RINGING]
            return int(edge + np.argmax(near > near.max() / 3))
    return len(steps)
