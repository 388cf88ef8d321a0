"""One of the processes that test_run.py starts with torchrun. It saves what it saw."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import diffpillars
from diffpillars import TrainConfig
from diffpillars.training.checkpoint import load_checkpoint
from diffpillars.training.distributed import join_processes
from diffpillars.training.folder import CHECKPOINT, RunFolder
from diffpillars.training.loop import train_loop
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step
from tests.model.helpers import miniature, start
from tests.model.own_classes import CrateFinder, Crates, TinyGan
from tests.model.training.test_accumulation import Regressor

out, recipe = Path(sys.argv[1]), miniature("clevr-small", batch_size=4)
group, _ = join_processes(torch.device("cpu"))
batches = replace(start(recipe)[1], group=group)


def fresh():
    return TrainState(start(recipe)[0].model, recipe.training, group=group)


def run(state, *stop, source=batches):
    train_loop(state, source, RunFolder(out / "run"), None, *stop)
    group.any(False)
    return state.step


def spoiled(step):
    batch = batches(step)
    batch.render_targets.images[0, 0, 0, 0] *= math.nan if group.rank == 1 else 1
    return batch


unbroken, stopped, resumed = fresh(), fresh(), fresh()
for step in range(4):
    train_step(unbroken, batches(step))
steps = [run(stopped, lambda: group.rank == 1 and stopped.step == 2)]
load_checkpoint(resumed, out / "run" / CHECKPOINT)
steps.append(run(resumed))

resumed.config, failure = replace(resumed.config, steps=6), None
for optimizer in resumed.optimizers.values():
    optimizer.config = resumed.config
try:
    run(resumed, source=spoiled)
except FloatingPointError as error:
    failure = str(error)

gan = TrainState(TinyGan(), recipe.training, group=group)
for step in range(2):
    train_step(gan, gan.model.collate([Crates(8)[2 * step + group.rank]]))
returned = diffpillars.train(TinyGan(), data=Crates(8), out=out / "gan", steps=2, device="cpu")

torch.manual_seed(0)
regressor = Regressor()
shared = TrainState(
    regressor, TrainConfig(precision="fp32", optimizer="sgd", accumulate=2), group=group
)
exchanges = []


def counted(process_group, bucket):
    exchanges.append(1)
    return allreduce_hook(process_group, bucket)


shared.optimizers[""].losses.register_comm_hook(None, counted)
train_step(shared, regressor.collate([*Crates(8)][group.rank :: 2]))


class Watched(Crates):
    def __getitem__(self, index):
        reads.append(index)
        return super().__getitem__(index)


reads = []
news = []
diffpillars.train(
    CrateFinder(),
    data=Crates(8),
    val_data=Watched(37, seed=1),
    out=out / "validated",
    steps=9,
    eval_every=2,
    val_metric="ap_bev",
    precision="fp32",
    device="cpu",
    callbacks=[
        lambda _: reads.clear() if len(news) == 0 else None,
        news.append,
        lambda step: group.rank == 1 and step.step == 3,
    ],
)

seen = {
    "accumulated": regressor.state_dict(),
    "exchanges": len(exchanges),
    "reads": reads,
    "metrics": [step.metrics for step in news],
    "steps": steps,
    "images": batches(0).images,
    "failure": failure,
    "parameters": [*resumed.model.parameters()],
    "unbroken": [*unbroken.model.parameters()],
    "gans": [*gan.model.parameters(), *returned.parameters()],
    "agreements": [group.all_equal(7), group.all_equal(group.rank)],
}
torch.save(seen, out / f"{group.rank}.pt")
