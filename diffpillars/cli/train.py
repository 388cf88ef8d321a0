from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from diffpillars.cli.options import parse_changes, parse_run
from diffpillars.models.catalog import presets
from diffpillars.runtime.console import is_main_process
from diffpillars.training.folder import WEIGHTS
from diffpillars.training.options import Run, is_recipe_file, load_run
from diffpillars.training.run import execute


def main(args: Sequence[str]) -> None:
    if args and is_recipe_file(args[0]):
        run = parse_changes("train", load_run(Path(args[0])), "The recipe in this file.", args)
    else:
        about = "Trains a preset, or a recipe file such as a run's recipe.yaml."
        run = parse_run("train", Run, presets(), Path("runs"), args, about)
    execute(run)
    if is_main_process():
        with suppress(OSError):  # the file that collects a job's output may be on a full disk
            print(
                f"Trained {run.training.steps} steps. The weights are in {run.out / WEIGHTS}",
                flush=True,
            )
