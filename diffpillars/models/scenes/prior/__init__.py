"""The scene prior: an unconditional diffusion model of the scenes that the bundled model finds.

noise, and any objects to keep → diffusion over a row of slots → Scene
"""

from diffpillars.models.scenes.prior.config import ScenePriorConfig
from diffpillars.models.scenes.prior.model import ScenePrior
from diffpillars.models.scenes.prior.presets import PRESETS

__all__ = ["PRESETS", "ScenePrior", "ScenePriorConfig"]
