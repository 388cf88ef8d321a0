"""GUPNet, DEVIANT and DID-M3D: one network, with two kinds of convolution and two depth heads.

image → backbone → neck → centres and 2D boxes → a RoI each → offset, size, heading, depth → boxes
"""

from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.detectors.roi.model import RoiDetector
from diffpillars.models.detectors.roi.presets import PRESETS
from diffpillars.models.detectors.roi.release import IMPORTERS

__all__ = ["IMPORTERS", "PRESETS", "RoiConfig", "RoiDetector"]
