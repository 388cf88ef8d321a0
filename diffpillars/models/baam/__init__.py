"""BAAM (Lee et al., CVPR 2023): a 6-DoF pose and a mesh for every car in an image."""

from diffpillars.models.baam.config import BaamConfig
from diffpillars.models.baam.model import Baam
from diffpillars.models.baam.presets import PRESETS

__all__ = ["PRESETS", "Baam", "BaamConfig"]
