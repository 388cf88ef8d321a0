"""BlobGAN (Epstein et al., 2022): a GAN that draws an image from a layout of soft ellipses."""

from diffpillars.models.gans.blobgan.config import PRESETS, BlobGanConfig
from diffpillars.models.gans.blobgan.model import BlobGan

__all__ = ["PRESETS", "BlobGan", "BlobGanConfig"]
