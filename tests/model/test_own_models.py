"""A user's own model trains as it would in a plain loop, and loads as it was trained."""

import copy
import ctypes
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffpillars
from diffpillars import InputError, Model, TrainConfig, build_model, load_model, preset
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step
from tests.model import habits
from tests.model.habits import HABITS, Plain, assert_trains_as_in_a_plain_loop
from tests.model.own_classes import Crates

QUICK = {"data": Crates(2), "device": "cpu", "batch_size": 2, "steps": 2}


@pytest.mark.parametrize("kind", HABITS)
def test_a_model_trains_as_in_a_plain_loop(kind, tmp_path):
    assert_trains_as_in_a_plain_loop(kind, "cpu", tmp_path)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_other_optimisers_step_as_torchs_plain_ones_do(optimizer, tmp_path):
    assert_trains_as_in_a_plain_loop(habits.HasASlicedWeight, "cpu", tmp_path, optimizer)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_a_sliced_parameter_steps_as_a_dense_one_does(optimizer):
    def stepped(model):
        state = TrainState(model, TrainConfig(optimizer=optimizer, precision="fp32"))
        for _ in range(2):
            train_step(state, model.collate([Crates(1)[0]]))
        return model.state_dict()

    sliced = habits.HasASlicedWeight()
    dense = copy.deepcopy(sliced)
    assert dense.fc.weight.is_contiguous() and not sliced.fc.weight.is_contiguous()
    assert_close(stepped(sliced), stepped(dense))


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "muon"])
def test_no_optimiser_moves_a_parameter_after_a_loss_that_is_not_finite(optimizer):
    habits.assert_stops_at_a_bad_loss(optimizer, "cpu")


def test_a_run_that_fails_gives_the_model_back_as_it_was(tmp_path):
    class Diverges(Plain):
        def losses(self, batch, progress):
            return {"box": self.error(batch) * (math.nan if progress else 1)}

    Diverges().save(tmp_path / "first")
    model = Diverges.from_pretrained(tmp_path / "first")
    before = copy.deepcopy(model)
    with pytest.raises(FloatingPointError):
        diffpillars.train(model, out=tmp_path, **QUICK)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.training, model.fingerprint) == (False, before.fingerprint)
    assert model.fc.weight.grad is None


def test_a_model_is_compiled_only_while_it_trains(tmp_path, monkeypatch):
    calls = []

    def counting(function, **options):
        return lambda *args: calls.append(1) or function(*args)

    monkeypatch.setattr(torch, "compile", counting)
    model = diffpillars.train(Plain(), out=tmp_path, compile=True, **QUICK)
    model(torch.rand(1, 3, 32, 48))
    assert len(calls) == 2


@pytest.mark.parametrize(("first", "second"), [("fp32", "bf16"), ("bf16", "fp32")])
def test_weights_record_the_precision_of_their_last_step(first, second, tmp_path):
    def is_bf16(precision, steps):
        options = QUICK | {"steps": steps, "precision": precision, "resume": True}
        diffpillars.train(Plain(), out=tmp_path, **options)
        return load_model(tmp_path / "weights.safetensors").trained_in_bf16

    assert is_bf16(first, 1) == is_bf16(second, 1) == (first == "bf16")
    assert is_bf16(second, 2) == (second == "bf16")


def test_a_tensor_that_no_file_would_hold_is_refused(tmp_path):
    class Grows(Plain):
        def losses(self, batch, progress):
            self.register_buffer("mean", batch.images.mean())
            return {"box": self.error(batch)}

    with pytest.raises(InputError, match="gained or lost the tensor mean"):
        diffpillars.train(Grows(), out=tmp_path, **QUICK)


@pytest.fixture
def dirty_memory():
    """glibc fills what it allocates, so that a kernel which reads unwritten memory goes wrong."""
    m_perturb = -6
    ctypes.CDLL(None).mallopt(m_perturb, 190)
    yield
    ctypes.CDLL(None).mallopt(m_perturb, 0)


class Convolves(Model):
    def __init__(self, layer, sides):
        super().__init__()
        self.layer = layer
        self.input = torch.randn(2, layer.in_channels, *sides)

    def losses(self, batch, progress):
        output = checkpoint(self.layer, self.input, use_reentrant=False)
        return {"square": output.float().square().mean()}


@pytest.mark.parametrize(
    ("kind", "sides", "kernel", "stride", "padding"),
    [
        (nn.Conv1d, (1,), 3, 2, 1),
        (nn.Conv2d, (1, 1), 3, 2, 1),
        (nn.Conv2d, (8, 1), 3, 2, 1),
        (nn.Conv2d, (8, 2), 2, 4, 1),
        (nn.Conv3d, (2, 4, 4), 3, 1, (1, 0, 1)),
        (nn.ConvTranspose2d, (8, 1), 3, 2, 1),
        (nn.ConvTranspose3d, (4, 4, 5), 3, 1, (2, 1, 2)),
    ],
)
def test_convolutions_of_narrow_maps_have_right_gradients_in_bfloat16(
    kind, sides, kernel, stride, padding, dirty_memory
):
    model = Convolves(kind(32, 16, kernel, stride, padding), sides)

    def gradient(precision):
        config = TrainConfig(precision=precision, learning_rate=0, max_grad_norm=1e9)
        train_step(TrainState(model, config), None)
        return model.layer.weight.grad

    want = gradient("fp32")
    assert 0 < (gradient("bf16") - want).norm() < 0.02 * want.norm()


def test_a_class_with_the_name_of_one_of_ours_loads(tmp_path):
    class CaDDN(Plain):
        pass

    model = diffpillars.train(CaDDN(), out=tmp_path, **QUICK)
    loaded = load_model(tmp_path / "weights.safetensors")
    assert type(loaded) is CaDDN
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_subclass_with_its_parents_name_and_ours_each_load_as_themselves(tmp_path):
    config = preset("clevr-dd3d").model
    ours = build_model(config)
    own = type("DD3D", (type(ours),), {"__module__": __name__})(config)
    for model in (ours, own):
        model.save(tmp_path / "weights")
        assert type(load_model(tmp_path / "weights")) is type(model)


def test_classes_of_one_name_are_told_apart_by_their_modules(tmp_path):
    kinds = [type("Twin", (Plain,), {"__module__": module}) for module in ("first", "second")]
    for kind in kinds:
        kind().save(tmp_path / "weights")
        assert type(load_model(tmp_path / "weights")) is kind
    kinds[1].__module__ = "moved"
    assert type(load_model(tmp_path / "weights")) is kinds[1]
    for kind in kinds:
        kind.__name__ = "Renamed"
    with pytest.raises(InputError, match="a Twin of the module second: import that class"):
        load_model(tmp_path / "weights")
