"""How an image is fitted to a network and its boxes are restored, and augmentation."""

from diffpillars.transforms.base import Framed, Stretch, Transform
from diffpillars.transforms.keep_focal import KeepFocal
from diffpillars.transforms.letterbox import Letterbox
from diffpillars.transforms.pad import Pad

__all__ = ["Framed", "KeepFocal", "Letterbox", "Pad", "Stretch", "Transform"]
