"""Options and guards that several commands share."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro

import dp_kernels
from diffpillars.devices import use_fastest_convolutions
from diffpillars.diffusion.samplers import Sampler, timesteps
from diffpillars.errors import InputError
from diffpillars.models import base
from diffpillars.models.catalog import load_model
from diffpillars.models.diffusion_pillars import DiffusionPillars

Device = Annotated[
    str, tyro.conf.arg(help="cpu, cuda, cuda:N, or auto for a GPU if one is usable.")
]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace files that already exist.")]
Seed = Annotated[int, tyro.conf.arg(help="Decides every random choice.")]

STYLE = (tyro.conf.FlagCreatePairsOff,)


def command(name: str, run: Callable[..., None]) -> Callable[[Sequence[str]], None]:
    """A subcommand's `main`, whose options are the parameters of `run`."""
    return lambda args: tyro.cli(run, args=args, prog=f"diffpillars {name}", config=STYLE)


def require_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    present = ["cpu", *["cuda"][:gpus], *(f"cuda:{i}" for i in range(gpus))]
    if name not in present:
        raise InputError(f"there is no device {name!r}: this machine has {', '.join(present)}")
    return torch.device(name)


def choose_device(name: str, ops: Sequence[str] | None = None) -> torch.device:
    """The device of a --device option, on which these ops can run, or by default all ops."""
    gpus = torch.cuda.device_count()
    device = require_device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cpu":
        return device
    # The trial launch takes memory, so each of torchrun's processes makes it on its own GPU.
    own = int(os.environ.get("LOCAL_RANK", 0)) % gpus if device.index is None else device.index
    if obstacle := dp_kernels.gpu_obstacle(f"cuda:{own}", ops):
        if name != "auto":
            raise InputError(f"cannot use {name}: {obstacle}")
        print(f"Using the CPU, not the GPU: {obstacle}", file=sys.stderr)
        return torch.device("cpu")
    torch.cuda.set_device(own)  # or pinning memory would open a context on the first GPU
    use_fastest_convolutions()
    return device


def check_split(name: str) -> None:
    """For a split that is to be written."""
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"--split may hold letters, digits, - and _ only, got {name!r}")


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
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the networks. auto is bf16 on a GPU and fp32 on the CPU. Geometry is never lowered."""

    def load(self) -> base.Model[Any]:
        if self.steps is not None:
            timesteps(self.steps)  # so that a bad count is not blamed on the first input file
        model = load_model(self.weights) if self.weights else DiffusionPillars.from_pretrained()
        if (self.steps or self.sampler) and not isinstance(model, DiffusionPillars):
            raise InputError(f"--steps and --sampler are for diffusion, not {type(model).__name__}")
        device = choose_device(self.device)
        is_auto = self.precision == "auto"
        model.infers_in_bf16 = device.type == "cuda" if is_auto else self.precision == "bf16"
        return model.to(device)

    def load_renderer(self) -> DiffusionPillars:
        if not isinstance(model := self.load(), DiffusionPillars):
            raise InputError(f"{self.weights} holds a {type(model).__name__}, which cannot render")
        return model

    def sampling(self, model: base.Model[Any]) -> dict[str, Any]:
        """The options that this model's methods take."""
        options = {"steps": self.steps, "sampler": self.sampler, "seed": self.seed}
        return options if isinstance(model, DiffusionPillars) else {}


Model = Annotated[ModelOptions, tyro.conf.arg(name="")]
