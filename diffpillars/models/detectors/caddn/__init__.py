"""CaDDN (Reading et al., CVPR 2021).

image → features and depth distributions → `frustum_to_bev` → BEV backbone → anchors → NMS → boxes
"""

from diffpillars.models.detectors.caddn.config import CaDDNConfig
from diffpillars.models.detectors.caddn.model import CaDDN
from diffpillars.models.detectors.caddn.presets import PRESETS
from diffpillars.models.detectors.caddn.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "CaDDN", "CaDDNConfig"]
