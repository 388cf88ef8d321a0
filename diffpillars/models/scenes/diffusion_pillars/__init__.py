"""DiffusionPillars. Equation numbers are those of the paper's supplement.

image, camera → BEV features → layout diffusion → BEV map → Scene
Scene, any camera → pillar image → image diffusion → image
"""

from diffpillars.models.scenes.diffusion_pillars.config import DiffusionPillarsConfig
from diffpillars.models.scenes.diffusion_pillars.model import DiffusionPillars
from diffpillars.models.scenes.diffusion_pillars.presets import PRESETS

__all__ = ["PRESETS", "DiffusionPillars", "DiffusionPillarsConfig"]
