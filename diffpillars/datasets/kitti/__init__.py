"""KITTI's 3D object benchmark (Geiger et al., CVPR 2012): its files, and its scoring rules."""

from diffpillars.datasets.kitti.calibration import Calibration
from diffpillars.datasets.kitti.dataset import Kitti
from diffpillars.datasets.kitti.evaluation import RESULT_FILES
from diffpillars.datasets.kitti.scoring import score_kitti

__all__ = ["RESULT_FILES", "Calibration", "Kitti", "score_kitti"]
