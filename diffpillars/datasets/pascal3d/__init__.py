"""The cars of Pascal3D+ (Xiang et al., WACV 2014): its files, its camera model and templates."""

from diffpillars.datasets.pascal3d.dataset import Pascal3D
from diffpillars.datasets.pascal3d.viewpoint import Viewpoint

__all__ = ["Pascal3D", "Viewpoint"]
