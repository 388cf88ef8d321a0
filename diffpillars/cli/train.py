from collections.abc import Sequence

from diffpillars.cli.runs import Run, execute, parse, teamed


def main(args: Sequence[str]) -> None:
    run = parse("train", Run, args)
    with teamed(run) as (team, device):
        execute(run, team, device)
