"""One of the processes that test_runs.py starts with torchrun. It saves what it saw."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import torch

from diffpillars.training.folder import CHECKPOINT, RunFolder
from diffpillars.training.loop import train
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step
from diffpillars.training.team import joined
from tests.model.helpers import miniature, start

out, recipe = Path(sys.argv[1]), miniature("clevr-small", batch_size=4)
with joined(torch.device("cpu")) as (team, _):
    batches = replace(start(recipe)[1], team=team)

    def fresh():
        return TrainState(start(recipe)[0].model, recipe.training, team=team)

    def run(state, *stop, source=batches):
        train(state, source, lambda _: torch.zeros(3, 4, 4), RunFolder(out / "run"), *stop)
        team.any(False)
        return state.step

    unbroken, stopped, resumed = fresh(), fresh(), fresh()
    for step in range(4):
        train_step(unbroken, batches(step))
    steps = [run(stopped, lambda: team.rank == 1 and stopped.step == 2)]
    resumed.load(out / "run" / CHECKPOINT)
    steps.append(run(resumed))

    def spoiled(step):
        batch = batches(step)
        batch.targets.images[0, 0, 0, 0] *= math.nan if team.rank == 1 else 1
        return batch

    resumed.config, failure = replace(resumed.config, steps=6), None
    try:
        run(resumed, source=spoiled)
    except FloatingPointError as error:
        failure = str(error)
    seen = {"steps": steps, "images": batches(0).inputs.images, "failure": failure}
    seen |= {
        "parameters": [*resumed.model.parameters()],
        "unbroken": [*unbroken.model.parameters()],
    }
    seen["agreements"] = [team.agree(7), team.agree(team.rank)]
    torch.save(seen, out / f"{team.rank}.pt")
