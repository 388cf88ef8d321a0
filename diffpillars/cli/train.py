from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from diffpillars.cli.options import parse_run
from diffpillars.models.catalog import presets
from diffpillars.runtime.console import is_main_process
from diffpillars.training.folder import WEIGHTS
from diffpillars.training.options import Run
from diffpillars.training.run import execute


def main(args: Sequence[str]) -> None:
    run = parse_run("train", Run, presets(), Path("runs"), args)
    execute(run)
    if is_main_process():
        with suppress(OSError):  # the file that collects a job's output may be on a full disk
            print(
                f"Trained {run.training.steps} steps. The weights are in {run.out / WEIGHTS}",
                flush=True,
            )
