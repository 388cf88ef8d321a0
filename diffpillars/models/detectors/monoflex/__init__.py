"""MonoFlex (Zhang et al., 2021): CenterNet with truncated objects on the border, and four depths.

image → backbone → deformable neck → heatmap with edge fusion → heads at its peaks → boxes
"""

from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.models.detectors.monoflex.model import MonoFlex
from diffpillars.models.detectors.monoflex.presets import PRESETS
from diffpillars.models.detectors.monoflex.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "MonoFlex", "MonoFlexConfig"]
