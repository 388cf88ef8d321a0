"""The papers' tables. Each function trains several runs under one folder, and scores them."""

from diffpillars.experiments.baam_ablation import ablate_baam
from diffpillars.experiments.car_comparison import compare_cars
from diffpillars.experiments.comparison import compare
from diffpillars.experiments.generator_comparison import compare_generators
from diffpillars.experiments.loss_ablation import ablate_losses
from diffpillars.experiments.overfitting import overfit
from diffpillars.experiments.prior_quality import score_prior

ABLATIONS = {  # the experiment that `diffpillars ablate` runs for each preset
    **dict.fromkeys(("clevr-small", "clevr-tiny", "clevr-paper"), ablate_losses),
    **dict.fromkeys(("apollo-baam", "pascal-baam", "streets-baam"), ablate_baam),
}

__all__ = [
    "ABLATIONS",
    "ablate_baam",
    "ablate_losses",
    "compare",
    "compare_cars",
    "compare_generators",
    "overfit",
    "score_prior",
]
