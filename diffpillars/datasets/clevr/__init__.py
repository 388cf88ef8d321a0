"""CLEVR (Johnson et al., CVPR 2017): its files, and a generator of new scenes by its rules."""

from diffpillars.datasets.clevr.dataset import Clevr
from diffpillars.datasets.clevr.generate import generate_clevr
from diffpillars.datasets.clevr.synthetic import SyntheticClevr

__all__ = ["Clevr", "SyntheticClevr", "generate_clevr"]
