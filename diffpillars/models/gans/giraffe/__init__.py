"""GIRAFFE (Niemeyer and Geiger, 2021): a GAN that composes a feature field for each object."""

from diffpillars.models.gans.giraffe.config import PRESETS, GiraffeConfig
from diffpillars.models.gans.giraffe.model import Giraffe

__all__ = ["PRESETS", "Giraffe", "GiraffeConfig"]
