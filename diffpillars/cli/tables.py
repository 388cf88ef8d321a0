"""What the commands that train several runs and print a table share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tyro

from diffpillars.cli.options import Device, Seed, field_names
from diffpillars.errors import declare_options
from diffpillars.experiments.tables import Table


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options of every table's command. A subclass adds its own, and its docstring is help."""

    imagenet: bool = True
    """Whether backbones start from ImageNet's weights, which are downloaded."""
    resume: bool = False
    """Continue each run in --out from its checkpoint."""
    overwrite: bool = False
    """Start again. Each earlier run in --out is kept until its new one has finished."""
    seed: Seed = 0
    device: Device = "auto"
    cuda_graph: bool | None = None
    """False launches each step op by op, where a GPU would replay it as one CUDA graph."""


def table_command(
    name: str, kind: type[TableOptions], experiment: Callable[..., Table]
) -> Callable[[Sequence[str]], None]:
    """A subcommand's `main`, which passes each option that is not None to the `experiment`."""

    def main(args: Sequence[str]) -> None:
        declare_options(field_names(kind))
        options = tyro.cli(kind, args=args, prog=f"diffpillars {name}")
        given = {key: value for key, value in vars(options).items() if value is not None}
        print(experiment(**given).markdown)

    return main
