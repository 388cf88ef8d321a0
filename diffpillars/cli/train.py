from collections.abc import Sequence

from diffpillars.cli.runs import Run, execute, parse, teamed
from diffpillars.models.catalog import PRESETS


def main(args: Sequence[str]) -> None:
    run = parse("train", Run, PRESETS, args)
    with teamed(run) as (team, device):
        execute(run, team, device)
