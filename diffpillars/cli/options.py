"""Options and guards that several commands share."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import tyro

from diffpillars.diffusion.samplers import Sampler
from diffpillars.errors import InputError
from diffpillars.models.diffusion_pillars import DiffusionPillars

Device = Annotated[str, tyro.conf.arg(help="cpu, cuda, cuda:N, or auto for a GPU if there is one.")]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace files that already exist.")]
Seed = Annotated[int, tyro.conf.arg(help="Decides every random choice.")]

STYLE = (tyro.conf.FlagCreatePairsOff,)


def command(name: str, run: Callable[..., None]) -> Callable[[Sequence[str]], None]:
    """A subcommand's `main`, whose options are the parameters of `run`."""
    return lambda args: tyro.cli(run, args=args, prog=f"diffpillars {name}", config=STYLE)


def choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    present = ["cpu", *["cuda"][:gpus], *(f"cuda:{i}" for i in range(gpus))]
    if name not in present:
        raise InputError(f"there is no device {name!r}: this machine has {', '.join(present)}")
    return torch.device(name)


def claim(paths: Sequence[Path], overwrite: bool) -> None:
    """Checks, before any work starts, that writing these paths will destroy nothing."""
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"{count} inputs would all be written to {path}: rename them")
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists: choose another --out, or pass --overwrite")


@dataclass(frozen=True)
class ModelOptions:
    weights: Path | None = None
    """A weights file, in place of the bundled one."""
    steps: int | None = None
    """Sampling steps, from 1 to 1000. By default, as the weights' config says."""
    sampler: Sampler | None = None
    """By default, as the weights' config says."""
    seed: Seed = 0
    device: Device = "auto"

    def load(self) -> DiffusionPillars:
        return DiffusionPillars.from_pretrained(self.weights).to(choose_device(self.device))

    @property
    def sampling(self) -> dict[str, Any]:
        return {"steps": self.steps, "sampler": self.sampler, "seed": self.seed}


Model = Annotated[ModelOptions, tyro.conf.arg(name="")]
