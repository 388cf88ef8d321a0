"""GIRAFFE (Niemeyer and Geiger, 2021): a GAN that composes a feature field for each object."""

from diffpillars.models.giraffe.config import PRESETS, GiraffeConfig
from diffpillars.models.giraffe.model import Giraffe

__all__ = ["PRESETS", "Giraffe", "GiraffeConfig"]
