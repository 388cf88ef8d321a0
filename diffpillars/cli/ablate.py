from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diffpillars import Recipe
from diffpillars.cli.options import parse_run
from diffpillars.experiments import ABLATIONS
from diffpillars.models.catalog import presets
from diffpillars.training.options import Run


@dataclass(frozen=True, kw_only=True)
class Ablation(Run):
    test_data: Path | None = None
    """The data set to score on. By default, --data."""
    test_split: str = "val"
    """The split to score on."""
    variants: tuple[str, ...] = ()
    """The variants to train, by their folders' names. By default, all."""


def main(args: Sequence[str]) -> None:
    known = {name: make for name, make in presets().items() if name in ABLATIONS}
    ablation = parse_run("ablate", Ablation, known, Path("runs/ablate"), args)
    experiment = ABLATIONS[args[0]]
    options = dict(vars(ablation))
    recipe = Recipe(options.pop("model"), options.pop("training"))
    print(experiment(recipe, **options).markdown)
