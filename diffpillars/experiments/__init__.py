"""The papers' tables. Each function trains several runs under one folder, and scores them."""

from diffpillars.experiments.baam_ablation import ablate_baam
from diffpillars.experiments.bca_comparison import compare_bca
from diffpillars.experiments.car_comparison import compare_cars
from diffpillars.experiments.comparison import compare
from diffpillars.experiments.figures import draw_figures
from diffpillars.experiments.generator_comparison import compare_generators
from diffpillars.experiments.loss_ablation import ablate_losses
from diffpillars.experiments.overfitting import overfit
from diffpillars.experiments.prior_quality import score_prior

ABLATIONS = {  # the experiment that `diffpillars ablate` runs for each preset
    "clevr-small": ablate_losses,
    "clevr-tiny": ablate_losses,
    "clevr-paper": ablate_losses,
    "clevr-paper-small": ablate_losses,
    "apollo-baam": ablate_baam,
    "pascal-baam": ablate_baam,
    "streets-baam": ablate_baam,
}

__all__ = [
    "ABLATIONS",
    "ablate_baam",
    "ablate_losses",
    "compare",
    "compare_bca",
    "compare_cars",
    "compare_generators",
    "draw_figures",
    "overfit",
    "score_prior",
]
