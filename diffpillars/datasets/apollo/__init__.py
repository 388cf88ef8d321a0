"""ApolloCar3D (Song et al., CVPR 2019): its files, its A3DP metric, and generated streets."""

from diffpillars.datasets.apollo.dataset import Apollo
from diffpillars.datasets.apollo.evaluation import score_a3dp
from diffpillars.datasets.apollo.generate import generate_streets
from diffpillars.datasets.apollo.streets import Streets

__all__ = ["Apollo", "Streets", "generate_streets", "score_a3dp"]
