"""Gradient accumulation, the backbone's own rate, and a model's call."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from diffpillars import InputError, Model, TrainConfig
from diffpillars.training.accumulation import split_batch
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step
from tests.model.helpers import miniature, start
from tests.model.own_classes import Crates, TinyGan


class Regressor(Model):
    """It has no batch statistics, and its loss is a mean over samples."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.Tanh(), nn.Flatten())
        self.head = nn.Linear(16 * 24, 16)
        self.sizes = []

    def losses(self, batch, progress):
        self.sizes.append(len(batch.images))
        places = self.head(self.backbone(batch.images.to(self.head.weight.dtype)))[:, :2]
        true = batch.instances.boxes[:, 0, :2].to(places.dtype)
        return {"place": F.mse_loss(places, true), "metrics/x": true[:, 0].mean()}


def stepped(model, batch, steps=1, **training):
    state = TrainState(copy.deepcopy(model), TrainConfig(precision="fp32", **training))
    return state.model, [train_step(state, batch) for _ in range(steps)]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(("parts", "sizes"), [(2, [4, 4]), (3, [2, 3, 3]), (8, [1] * 8)])
def test_accumulating_gives_the_whole_batchs_update(optimizer, parts, sizes):
    model = Regressor().double()
    batch = model.collate([*Crates(8)])
    options = {"optimizer": optimizer, "max_grad_norm": 0.5, "learning_rate": 0.01}
    whole, whole_logs = stepped(model, batch, 3, **options)
    split, split_logs = stepped(model, batch, 3, accumulate=parts, **options)
    assert split.sizes == 3 * sizes and whole_logs[0]["gradient_norm"] > 0.5
    assert not torch.equal(whole.head.weight, model.head.weight)
    assert_close(split.state_dict(), whole.state_dict(), rtol=0, atol=1e-12)
    assert_close(split_logs, whole_logs, rtol=1e-6, atol=1e-7)  # reports are float32


def test_shipped_models_and_gans_accumulate():
    state, batches = start(miniature("clevr-small", accumulate=2))
    assert all(value.isfinite() for value in train_step(state, batches(0)).values())
    gan = TinyGan()
    _, (logs,) = stepped(gan, gan.collate([*Crates(8)]), accumulate=4)
    assert logs["gradient_norm/generator"] > 0 and logs["gradient_norm/discriminator"] > 0


def test_a_batch_of_ones_own_is_split_or_refused():
    batch = {"x": torch.arange(4), "names": list("abcd"), "scale": torch.tensor(2.0)}
    (_, _), (second, share) = split_batch(batch, 4, 2)
    assert (second["x"].tolist(), second["names"], second["scale"], share) == (
        [2, 3],
        ["c", "d"],
        2,
        0.5,
    )
    with pytest.raises(InputError, match=r"has the shape \[9, 3\]"):
        split_batch({"points": torch.zeros(9, 3)}, 4, 2)
    with pytest.raises(InputError, match="8 samples into 9 parts"):
        stepped(Regressor(), None, accumulate=9)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "muon"])
def test_the_backbone_steps_as_it_would_at_its_own_rate(optimizer):
    model = Regressor()
    batch = model.collate([*Crates(8)])
    options = {"optimizer": optimizer, "weight_decay": 0.1}
    mixed, _ = stepped(model, batch, learning_rate=0.01, backbone_rate=0.25, **options)
    fast, _ = stepped(model, batch, learning_rate=0.01, **options)
    slow, _ = stepped(model, batch, learning_rate=0.0025, **options)
    assert_close(mixed.head.state_dict(), fast.head.state_dict(), rtol=0, atol=0)
    assert_close(mixed.backbone.state_dict(), slow.backbone.state_dict(), rtol=0, atol=0)
    assert not torch.equal(fast.backbone[0].weight, slow.backbone[0].weight)
    with pytest.raises(InputError, match="TinyGan has none"):
        stepped(TinyGan(), None, backbone_rate=0.1)


def test_calling_a_model_gives_its_losses():
    model = Regressor()
    batch = model.collate([*Crates(2)])
    assert_close(model(batch, 0.5), model.losses(batch, 0.5), rtol=0, atol=0)
