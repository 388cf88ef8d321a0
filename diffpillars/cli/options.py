"""Options that several commands share, and the parsing of a command's arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro

import diffpillars

Device = Annotated[
    str, tyro.conf.arg(help="cpu, cuda, cuda:N, or auto for a GPU if one is usable.")
]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace files that already exist.")]
Force = Annotated[
    bool, tyro.conf.arg(help="Take the scene even if its render does not look like the picture.")
]
Seed = Annotated[int, tyro.conf.arg(help="Decides every random choice.")]
Json = Annotated[bool, tyro.conf.arg(help="Print JSON in place of a table.")]
Classes = Annotated[
    tuple[str, ...],
    tyro.conf.arg(
        metavar="NAME[=IOU] ...",
        help="The KITTI-format classes to score, and the overlap that a match must exceed, as in "
        "Sedan=0.7 Bus=0.5. A name alone gets KITTI's overlaps for that class, or else Car's.",
    ),
]
AllObjects = Annotated[
    bool,
    tyro.conf.arg(
        help="Count every KITTI-format object, with no difficulty rule and no need for 2D boxes."
    ),
]

STYLE = (tyro.conf.FlagCreatePairsOff,)
# These set several of a detector's options at once, which later flags may change again.
PUBLISHED_FLAGS = {"--model.published": True, "--model.no-published": False}
RunType = TypeVar("RunType")


def command(name: str, run: Callable[..., None]) -> Callable[[Sequence[str]], None]:
    """A subcommand's `main`, whose options are the parameters of `run`."""
    return lambda args: tyro.cli(run, args=args, prog=f"diffpillars {name}", config=STYLE)


def parse_run(
    name: str,
    kind: Callable[..., RunType],
    presets: Mapping[str, Callable[[], "diffpillars.Recipe"]],
    out: Path,
    args: Sequence[str],
) -> RunType:
    """A `kind` of run for the preset that `args` name, with the fields that they change."""
    switches = [PUBLISHED_FLAGS[arg] for arg in args if arg in PUBLISHED_FLAGS]
    changes = {"model.published": switches[-1]} if switches else {}
    args = [arg for arg in args if arg not in PUBLISHED_FLAGS]
    # Only the preset that is named is built. Without one, the help lists them all.
    is_named = bool(args) and args[0] in presets
    names = [args[0]] if is_named else list(presets)
    runs = {}
    for preset in names:
        make_recipe = presets[preset]
        recipe = make_recipe().override(changes) if is_named else make_recipe()
        description = make_recipe.__doc__ or ""
        run = kind(model=recipe.model, training=recipe.training, out=out / preset)
        runs[preset] = description, run
    prog = f"diffpillars {name}"
    return tyro.extras.overridable_config_cli(runs, args=args, prog=prog, config=STYLE)


@dataclass(frozen=True)
class _ModelOptions:
    weights: Path | None = None
    """A weights file, in place of the bundled one."""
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
