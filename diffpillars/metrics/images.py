"""Image quality, at one fixed size so that models of any resolution compare."""

import math

import numpy as np
from PIL import Image
from torch import Tensor

import dp_kernels
from diffpillars.data.samples import View
from diffpillars.files import to_bytes

WIDTH, HEIGHT = 192, 128
MAX_PSNR = 100.0  # what equal pictures score


def psnr(image: Tensor, view: View) -> tuple[float, float | None]:
    """PSNR in dB over the whole picture, and inside the true boxes' outlines if there are any."""
    errors = np.square(_box_filtered(image) - _box_filtered(view.image)).mean(axis=0)
    boxes = view.truth.boxes[None]
    projection = view.truth.camera.resized(WIDTH, HEIGHT).projection()[None]
    raster = dp_kernels.rasterize_pillars(
        boxes, boxes[..., :0], boxes.new_empty(1, 0), projection, (HEIGHT, WIDTH)
    )
    inside = errors[raster.mask[0].numpy() >= 0]
    return _decibels(errors.mean()), _decibels(inside.mean()) if inside.size else None


def _box_filtered(image: Tensor) -> np.ndarray:
    """The picture as a PNG would hold it, reduced without rounding it again."""
    planes = (Image.fromarray(plane) for plane in (to_bytes(image).cpu() / 255).numpy())
    return np.stack([np.array(p.resize((WIDTH, HEIGHT), Image.Resampling.BOX)) for p in planes])


def _decibels(mse: float) -> float:
    return min(-10 * math.log10(mse), MAX_PSNR) if mse else MAX_PSNR
