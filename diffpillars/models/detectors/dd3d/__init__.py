"""DD3D (Park et al., 2021): FCOS with a third tower, which predicts a 3D box at every location.

image → backbone → FPN → class, 2D box and 3D box towers → 2D NMS → boxes
"""

from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.models.detectors.dd3d.model import DD3D
from diffpillars.models.detectors.dd3d.presets import PRESETS

__all__ = ["DD3D", "PRESETS", "DD3DConfig"]
