"""Options that several commands share, and the parsing of a command's arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro

import diffpillars
from diffpillars.errors import declare_options

Device = Annotated[
    str, tyro.conf.arg(help="cpu, cuda, cuda:N, or auto for a GPU if one is usable.")
]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace files that already exist.")]
Force = Annotated[
    bool, tyro.conf.arg(help="Take the scene even if its render does not look like the picture.")
]
Seed = Annotated[int, tyro.conf.arg(help="Decides every random choice.")]
MinScore = Annotated[
    float | None,
    tyro.conf.arg(help="Keep the boxes that score above this. By default, as the weights say."),
]
Json = Annotated[bool, tyro.conf.arg(help="Print JSON in place of a table.")]
Classes = Annotated[
    tuple[str, ...],
    tyro.conf.arg(
        metavar="NAME[=IOU] ...",
        help="The classes to score, and the overlap that a match must exceed, as in Sedan=0.7 "
        "Bus=0.5. In KITTI's format, a name alone gets that class's overlaps, or else Car's.",
    ),
]
AllObjects = Annotated[
    bool,
    tyro.conf.arg(
        help="Count every KITTI-format object, with no difficulty rule and no need for 2D boxes."
    ),
]

STYLE = (tyro.conf.FlagCreatePairsOff,)  # for commands whose switches are all off by default
# These set several of a detector's options at once, which later flags may change again.
PUBLISHED_FLAGS = {"--model.published": True, "--model.no-published": False}
SHORT_OPTIONS = {"--steps": "--training.steps", "--seed": "--training.seed"}
SHORT_NOTE = "--steps and --seed are short for --training.steps and --training.seed."
RunType = TypeVar("RunType", bound="diffpillars.Recipe")


def command(name: str, run: Callable[..., None]) -> Callable[[Sequence[str]], None]:
    """A subcommand's `main`, whose options are the parameters of `run`."""

    def main(args: Sequence[str]) -> None:
        declare_options(parameter_names(run))
        tyro.cli(run, args=args, prog=f"diffpillars {name}", config=STYLE)

    return main


def parameter_names(run: Callable[..., None]) -> list[str]:
    """The names of the options of a command that is a function."""
    names = list(inspect.signature(run).parameters)
    return [*names, *field_names(_ModelOptions())] if "options" in names else names


def field_names(config: Any, prefix: str = "") -> list[str]:
    """The dotted names of the options of a command that is a dataclass."""
    names = []
    for field in fields(config):
        value = getattr(config, field.name, None)
        name = prefix + field.name
        names += field_names(value, f"{name}.") if is_dataclass(value) else [name]
    return names


def parse_run(
    name: str,
    kind: Callable[..., RunType],
    presets: Mapping[str, Callable[[], "diffpillars.Recipe"]],
    out: Path,
    args: Sequence[str],
    about: str | None = None,
) -> RunType:
    """A `kind` of run for the preset that `args` name, with the fields that they change."""
    prog = f"diffpillars {name}"
    if not args or args[0] not in presets:  # the help, or the error, lists them all
        runs = {}
        for preset, make_recipe in presets.items():
            recipe = make_recipe()
            runs[preset] = make_recipe.__doc__ or "", kind(recipe.model, recipe.training)
        return tyro.extras.overridable_config_cli(runs, args=args, prog=prog, description=about)
    make_recipe = presets[args[0]]
    recipe = make_recipe()
    run = kind(recipe.model, recipe.training, out=out / args[0])
    return parse_changes(name, run, make_recipe.__doc__ or "", args)


def parse_changes(name: str, run: RunType, description: str, args: Sequence[str]) -> RunType:
    """The run that the first of `args` names, with the fields that the others change."""
    declare_options(field_names(run))
    options = []
    for arg in args[1:]:
        option, equals, value = arg.partition("=")
        if arg in PUBLISHED_FLAGS:
            run = run.override({"model.published": PUBLISHED_FLAGS[arg]})
        else:
            options.append(SHORT_OPTIONS.get(option, option) + equals + value)
    return tyro.cli(
        type(run),
        default=run,
        args=options,
        prog=f"diffpillars {name} {args[0]}",
        description=f"{description}\n\n{SHORT_NOTE}",
        config=(tyro.conf.AvoidSubcommands,),
    )


@dataclass(frozen=True)
class _ModelOptions:
    weights: Path | None = None
    """A weights file in place of the bundled one, or paper for the paper's own method."""
    steps: int | None = None
    """Sampling steps, from 1 to 1000. By default, as the weights' config says."""
    sampler: Literal["ddim", "ancestral"] | None = None
    """The diffusion sampler. By default, as the weights' config says."""
    seed: Seed = 0
    device: Device = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The networks' dtype. auto is bf16 on a GPU. A CPU uses bf16 only to render, if it has it."""

    def load(self) -> "diffpillars.Model[Any]":
        return diffpillars.load_model(self.weights, self.device, self.precision)

    @property
    def sampling(self) -> dict[str, Any]:
        return {"steps": self.steps, "sampler": self.sampler, "seed": self.seed}


ModelOptions = Annotated[_ModelOptions, tyro.conf.arg(name="")]
