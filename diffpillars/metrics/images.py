"""PSNR and SSIM, at one fixed size so that models of any resolution can be compared."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

import dp_kernels
from diffpillars.images import to_bytes
from diffpillars.structures import Sample

WIDTH = 192
HEIGHT = 128
MAX_PSNR = 100.0  # what equal pictures score
SSIM_SIGMA = 1.5
SSIM_RADIUS = 5


class Quality(NamedTuple):
    """PSNR and SSIM over the whole picture, and over the pixels of the true boxes, if any."""

    psnr: float
    psnr_objects: float | None
    ssim: float
    ssim_objects: float | None


def quality(image: Tensor, truth: Sample) -> Quality:
    """How close an image is to the sample's."""
    a = box_filtered(image)
    b = box_filtered(truth.image)
    errors = np.square(a - b).mean(axis=0)
    similarity = _ssim_map(a, b)
    boxes = truth.instances.boxes[None].float()
    projection = truth.camera.resized(WIDTH, HEIGHT).projection()[None]
    raster = dp_kernels.rasterize_pillars(
        boxes, boxes[..., :0], boxes.new_empty(1, 0), projection, (HEIGHT, WIDTH)
    )
    inside = raster.mask[0].numpy() >= 0
    return Quality(
        _decibels(errors.mean()),
        _decibels(errors[inside].mean()) if inside.any() else None,
        float(similarity[SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS].mean()),
        float(similarity[inside].mean()) if inside.any() else None,
    )


def mean_quality(qualities: Sequence[Quality]) -> dict[str, float | None]:
    """Each figure's mean over the pictures that have it."""
    columns = {name: [getattr(q, name) for q in qualities] for name in Quality._fields}
    known = {name: [v for v in values if v is not None] for name, values in columns.items()}
    return {name: fmean(values) if values else None for name, values in known.items()}


def box_filtered(image: Tensor) -> np.ndarray:
    """The image rounded to 8 bits, as a PNG holds it, and then box-filtered to the fixed size."""
    planes = (Image.fromarray(plane) for plane in (to_bytes(image).cpu() / 255).numpy())
    return np.stack([np.array(p.resize((WIDTH, HEIGHT), Image.Resampling.BOX)) for p in planes])


def _ssim_map(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Wang et al.'s (2004) index in Gaussian windows, as a mean over the colours."""
    from scipy.ndimage import gaussian_filter  # slow to import

    moments = np.stack([a, b, a * a + b * b, a * b]).astype(np.float64)
    x, y, squares, product = gaussian_filter(moments, SSIM_SIGMA, radius=SSIM_RADIUS, axes=(2, 3))
    luminance = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * (product - x * y) + 0.03**2) / (squares - x * x - y * y + 0.03**2)
    return (luminance * structure).mean(axis=0)


def _decibels(mse: float) -> float:
    return min(-10 * math.log10(mse), MAX_PSNR) if mse else MAX_PSNR
