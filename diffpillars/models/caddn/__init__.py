"""CaDDN (Reading et al., CVPR 2021).

image → features and depth distributions → `frustum_to_bev` → BEV backbone → anchors → NMS → boxes
"""

from diffpillars.models.caddn.config import CaDDNConfig
from diffpillars.models.caddn.model import CaDDN
from diffpillars.models.caddn.presets import PRESETS
from diffpillars.models.caddn.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "CaDDN", "CaDDNConfig"]
