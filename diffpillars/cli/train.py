from collections.abc import Sequence

from diffpillars.cli.execution import execute, teamed
from diffpillars.cli.runs import Run, parse
from diffpillars.models.catalog import PRESETS


def main(args: Sequence[str]) -> None:
    run = parse("train", Run, PRESETS, args)
    with teamed(run) as (team, device):
        execute(run, team, device)
