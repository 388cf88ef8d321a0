"""GSNet (Ke et al., ECCV 2020): poses and meshes, with geometrical and scene-aware supervision."""

from diffpillars.models.meshes.gsnet.config import GsnetConfig
from diffpillars.models.meshes.gsnet.model import Gsnet
from diffpillars.models.meshes.gsnet.presets import PRESETS

__all__ = ["PRESETS", "Gsnet", "GsnetConfig"]
