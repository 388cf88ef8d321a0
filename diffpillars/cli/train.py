from collections.abc import Sequence

from diffpillars.cli.execution import execute, saved_files, teamed
from diffpillars.cli.runs import Run, parse
from diffpillars.models.catalog import PRESETS


def main(args: Sequence[str]) -> None:
    run = parse("train", Run, PRESETS, args)
    saved_files(run)  # before the processes meet, and any of them can write
    with teamed(run) as (team, device):
        execute(run, team, device)
