"""Models with habits of ordinary PyTorch code, and the plain loop that `train` must agree with."""

import copy
from functools import partial

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffpillars
from diffpillars import Instances, Model, TrainConfig
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep, train_step
from tests.model.own_classes import Crates

STEPS = 6
RATE = 1e-2
DECAY = 0.1
BETAS = 0.8, 0.9


class Plain(Model):
    classes = ("crate",)

    def __init__(self):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.fc = nn.Linear(48, 7)

    def forward(self, images):
        return self.fc(images[:, 0].mean(dim=1) + 0.5).float()

    def error(self, batch):
        return (self(batch.images) - batch.instances.boxes[:, 0]).square().mean()

    def losses(self, batch, progress):
        return {"box": self.error(batch)}

    def predict(self, images, projections):
        boxes = self(images).abs()[:, None]
        return Instances(boxes, torch.zeros_like(boxes[..., 0], dtype=torch.int64))

    def visualize(self, sample):
        return None


class ClipsInPlace(Plain):
    def losses(self, batch, progress):
        with torch.no_grad():
            self.fc.weight.clamp_(-0.01, 0.01)
        return {"box": self.error(batch)}


class ReplacesData(Plain):
    def losses(self, batch, progress):
        self.fc.weight.data = self.fc.weight.data.clamp(-0.01, 0.01)
        return {"box": self.error(batch)}


class ReplacesABuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("brightness", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(0))

    def losses(self, batch, progress):
        self.brightness = self.brightness + batch.images.mean()
        self.calls = self.calls + 1
        return {"box": self.error(batch)}


class PenalisesAList(Plain):
    def __init__(self):
        super().__init__()
        self.penalised = [self.fc.weight]

    def losses(self, batch, progress):
        return {"box": self.error(batch), "l1": sum(x.abs().sum() for x in self.penalised)}


class PenalisesInAClosure(Plain):
    def __init__(self):
        super().__init__()
        self.penalty = lambda: self.fc.weight.abs().sum()

    def losses(self, batch, progress):
        return {"box": self.error(batch), "l1": self.penalty()}


class HasHooks(Plain):
    def __init__(self):
        super().__init__()
        self.fc.weight.register_hook(torch.zeros_like)
        self.fc.bias.register_post_accumulate_grad_hook(self.reverse)

    @staticmethod
    def reverse(parameter):
        parameter.grad.neg_()


class LeavesAutocast(Plain):
    def losses(self, batch, progress):
        with torch.autocast(self.device.type, torch.bfloat16, enabled=progress < 0.5):
            return {"box": self.error(batch)}


class Unfreezes(Plain):
    def __init__(self):
        super().__init__()
        self.fc.weight.requires_grad_(False)

    def losses(self, batch, progress):
        self.fc.weight.requires_grad_(progress >= 0.5)
        return {"box": self.error(batch)}


class Recomputes(Plain):
    def forward(self, images):
        return checkpoint(super().forward, images.detach().requires_grad_(), use_reentrant=True)


class HasASlicedWeight(Plain):
    def __init__(self):
        super().__init__()
        self.fc.weight = nn.Parameter(torch.randn(7, 96).div(10)[:, ::2])
        self.fc.bias = nn.Parameter(torch.randn(7, 3)[:, 0])


HABITS = [Plain, *Plain.__subclasses__()]


def trained_in_a_plain_loop(model, data, optimizer):
    groups = [
        {"params": [model.fc.weight], "weight_decay": DECAY},
        {"params": [model.fc.bias], "weight_decay": 0},
    ]
    if optimizer == "sgd":
        plain = torch.optim.SGD(groups, RATE, BETAS[0], foreach=False)
    else:
        kind = torch.optim.Adam if optimizer == "adam" else torch.optim.AdamW
        plain = kind(groups, RATE, BETAS, foreach=False)
    batch = model.collate([data[0]]).to(model.device)
    for step in range(STEPS):
        plain.zero_grad()
        with torch.autocast(model.device.type, torch.bfloat16):
            losses = model.losses(batch, step / STEPS)
        sum(losses.values()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        plain.step()
    return model


def assert_trains_as_in_a_plain_loop(kind, device, out, optimizer="adamw", **options):
    data = Crates(1)
    trained = diffpillars.train(
        kind(),
        data=data,
        out=out,
        device=device,
        workers=0,
        steps=STEPS,
        batch_size=1,
        precision="bf16",
        ema_decay=0.0,
        optimizer=optimizer,
        learning_rate=RATE,
        betas=BETAS,
        weight_decay=DECAY,
        **options,
    )
    want = trained_in_a_plain_loop(kind().to(device), data, optimizer)
    assert_close(trained.state_dict(), want.state_dict(), rtol=0, atol=RATE / 100)


def assert_stops_at_a_bad_loss(optimizer, device, graphed=False):
    """The third step's loss is not finite. With a graph, that step is a replay."""
    model = Plain()
    model.matrix = nn.Parameter(torch.randn(16, 16))  # which Muon takes
    model.losses = lambda batch, _: {"box": model.error(batch) * model.matrix.square().mean()}
    model.loss_phase = lambda _: 0
    state = TrainState(model.to(device), TrainConfig(optimizer=optimizer, weight_decay=DECAY))
    take_step = GraphedStep(state) if graphed else partial(train_step, state)
    good = model.collate([Crates(1)[0]]).to(device)
    bad = good._replace(images=good.images * torch.nan)
    moved = []
    for batch in (good, good, bad, good):
        before = copy.deepcopy(list(model.parameters()))
        take_step(batch)
        moved.append({not torch.equal(*x) for x in zip(before, model.parameters(), strict=True)})
    assert moved == [{True}, {True}, {False}, {False}]
