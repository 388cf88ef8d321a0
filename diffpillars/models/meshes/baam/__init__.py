"""BAAM (Lee et al., CVPR 2023): a 6-DoF pose and a mesh for every car in an image."""

from diffpillars.models.meshes.baam.config import BaamConfig
from diffpillars.models.meshes.baam.model import Baam
from diffpillars.models.meshes.baam.presets import PRESETS

__all__ = ["PRESETS", "Baam", "BaamConfig"]
